"""`load`: a model with its tokenizer, generating or embedding text on the fast path."""

import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, Self, TypeVar

from inkstream.backends.choice import create_backend, device_for, packs
from inkstream.backends.neighbours import ALONE, Neighbours
from inkstream.backends.pooling import Floats
from inkstream.chat.chunks import ChatChunk, read_chunks
from inkstream.chat.messages import ChatOptions, Message, Tool, conversation
from inkstream.chat.reader import Reader
from inkstream.chat.replies import Reply
from inkstream.chat.turn import Chat
from inkstream.embedding import Embedder, EmbedOptions, Text
from inkstream.engine.engine import Engine
from inkstream.engine.request import OnToken
from inkstream.errors import RequestError
from inkstream.forks import fork_safe
from inkstream.loading.model import Model, open_model
from inkstream.options import UNLIMITED, GenerateOptions
from inkstream.results import Completion, Token
from inkstream.settings import DEFAULT_MODEL, LoadSettings
from inkstream.spec import PoolingSpec
from inkstream.text.tokenizer import Tokenizer

EXAMPLE_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

Prompt = str | list[int]
Conversation = str | Sequence[Message | Mapping[str, Any]]
Tools = Sequence[Tool | Mapping[str, Any]]
ModelJob = Literal["generate", "embed"]
_Result = TypeVar("_Result")
_Submit = Callable[[OnToken | None], Future[Completion]]


class ModelCard(NamedTuple):
    """What a checkpoint says about its own use."""

    revision: str | None = None
    """Its commit on the hub."""
    chat_defaults: Mapping[str, Any] = {}
    """The `GenerateOptions` fields that its publisher recommends for chat."""
    slides: bool = False
    """Whether a server should slide its window by default, and not refuse a long prompt."""
    pooling: PoolingSpec | None = None
    """Only an embedding model has one."""


class LanguageModel:
    """Any number of threads may generate at once: the engine batches their work."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        card: ModelCard = ModelCard(),  # noqa: B008
        in_weight_cache: bool = False,
    ) -> None:
        self.name = name
        self.card = card
        self.in_weight_cache = in_weight_cache
        self.job: ModelJob = "embed" if card.pooling else "generate"
        self.engine = engine
        self.context = engine.backend.context
        self.tokenizer = engine.tokenizer
        self._close = weakref.finalize(self, engine.close)

    @cached_property
    def chat_format(self) -> Chat:
        """Turns conversations into prompts. A `RequestError` if the model has no chat template."""
        self.require("generate")
        return Chat(self.tokenizer, lengths=self.engine.lengths)

    @cached_property
    def embedder(self) -> Embedder:
        """The parts of `embed`. A `RequestError` if this is not an embedding model."""
        self.require("embed")
        assert self.card.pooling
        return Embedder(self.engine, self.card.pooling)

    def require(self, job: ModelJob) -> None:
        """Refuse a job that the model cannot do."""
        if job == self.job:
            return
        if job == "generate":
            problem = "is an embedding model, and cannot generate text. Use a language model"
        else:
            problem = f"generates text, and cannot embed it. Use a model such as {EXAMPLE_EMBEDDER}"
        raise RequestError(f"{self.name} {problem}", "model")

    def generate(
        self,
        prompt: Prompt,
        options: GenerateOptions | None = None,
        on_token: OnToken | None = None,
        **fields: Any,
    ) -> Completion:
        """Continue `prompt`. Keyword arguments are fields of `GenerateOptions`."""
        return _wait_for(self._submitter(prompt, options, fields)(on_token))

    def stream(
        self, prompt: Prompt, options: GenerateOptions | None = None, **fields: Any
    ) -> Generator[Token, None, Completion]:
        """Yield tokens as they come. Closing or dropping the generator ends the work."""
        return self._tokens_of(self._submitter(prompt, options, fields))

    def chat(self, messages: Conversation, tools: Tools | None = None, **fields: Any) -> Reply:
        """Answer a conversation. Keywords are fields of `GenerateOptions` or `ChatOptions`."""
        submit, reader = self._prepare_turn(messages, tools, fields)
        return reader.finish(_wait_for(submit(None)))[1]

    def stream_chat(
        self, messages: Conversation, tools: Tools | None = None, **fields: Any
    ) -> Generator[ChatChunk, None, None]:
        """Yield the reply in pieces. Closing or dropping the generator ends the work."""
        submit, reader = self._prepare_turn(messages, tools, fields)
        return read_chunks(self._tokens_of(submit), reader)

    def embed(self, texts: str | Sequence[Text], **fields: Any) -> Floats:
        """A row for each text or list of ids. Keyword arguments are fields of `EmbedOptions`."""
        embedder, options = self.embedder, EmbedOptions(**fields)
        encoded = embedder.encode([texts] if isinstance(texts, str) else texts, options)
        return _wait_for(embedder.submit(encoded, options, cache_scope="")).vectors

    def encode(self, prompt: Prompt, options: GenerateOptions) -> list[int]:
        """A prompt's ids. An empty one becomes the beginning-of-text token, if there is one."""
        self.require("generate")
        tokenizer = self.tokenizer
        if not isinstance(prompt, str | list):
            kind = type(prompt).__name__
            raise RequestError(f"prompt must be text or a list of token ids, not {kind}", "prompt")
        if isinstance(prompt, str):
            self.engine.lengths.check_text(len(prompt), tokenizer, options)
            prompt = tokenizer.encode(prompt)
        return prompt if prompt or tokenizer.begin_token is None else [tokenizer.begin_token]

    def close(self) -> None:
        """End the engine. This also happens when the model is dropped, and at exit."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submitter(
        self, prompt: Prompt, options: GenerateOptions | None, fields: dict[str, Any]
    ) -> _Submit:
        options = GenerateOptions(**{**dict(options or ()), **fields})
        return partial(self.engine.submit, self.encode(prompt, options), options, cache_scope="")

    def _prepare_turn(
        self, messages: Conversation, tools: Tools | None, fields: dict[str, Any]
    ) -> tuple[_Submit, Reader]:
        for_chat = {name: fields.pop(name) for name in ChatOptions.model_fields if name in fields}
        chat_options = ChatOptions.model_validate({"tools": tools and list(tools), **for_chat})
        defaults = {"overflow": "stop", "max_new_tokens": UNLIMITED, **self.card.chat_defaults}
        options = GenerateOptions(**defaults | fields)
        if options.max_new_tokens == UNLIMITED and options.overflow != "stop":
            problem = f'overflow "{options.overflow}" needs a limit. Give max_new_tokens'
            raise RequestError(problem, "max_new_tokens")
        turn = self.chat_format.prepare(conversation(messages), chat_options, options)
        submit = partial(self.engine.submit, constraint=turn.constraint, cache_scope="")
        return partial(submit, turn.prompt, options), turn.reader()

    def _tokens_of(self, submit: _Submit) -> Generator[Token, None, Completion]:
        """A method, so that a stream keeps its model alive."""
        tokens: SimpleQueue[Token | None] = SimpleQueue()
        future = submit(tokens.put)
        future.add_done_callback(lambda _: tokens.put(None))
        try:
            while token := tokens.get():
                yield token
            return future.result()
        finally:
            future.cancel()


def _wait_for(future: Future[_Result]) -> _Result:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


@fork_safe()
def load(name: str | Path = DEFAULT_MODEL, **settings: Any) -> LanguageModel:
    """Load a folder or a Hugging Face model. Keyword arguments are fields of `LoadSettings`."""
    asked = LoadSettings.checked(**settings)
    asked = asked.model_copy(update={"device": device_for(asked)})
    return start_model(name, *open_model(name, asked, packs(asked)), asked, ALONE)


def start_model(
    name: str | Path,
    model: Model,
    tokenizer: Tokenizer,
    asked: LoadSettings,
    neighbours: Neighbours,
) -> LanguageModel:
    backend = create_backend(model.spec, model.weights, model.parameters, neighbours, **dict(asked))
    card = ModelCard(model.revision, model.sampling_defaults, model.slides, model.spec.pooling)
    engine = Engine(backend, tokenizer, asked.max_queue)
    return LanguageModel(str(name), engine, card, model.in_weight_cache)
