"""From texts to vectors: what a caller may ask of an embedding model, and its length limit."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from functools import cached_property, partial

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from inkstream.backends.pooling import Floats
from inkstream.engine.embedding import EmbeddingCall, Embeddings
from inkstream.engine.engine import Engine
from inkstream.errors import ContextLengthError, RequestError
from inkstream.spec import PoolingSpec
from inkstream.text.pieces import special_tokens_around

Text = str | list[int]

CHARACTERS_PER_TOKEN = 8
"""More than most texts have, so that the first try at a long text is nearly always the last."""
SETTLED_TOKENS = 256
"""Where a text is cut, no token this far before the cut can change."""


class EmbedOptions(BaseModel):
    """How to embed texts. Types are strict, and an unknown field is refused."""

    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, use_attribute_docstrings=True
    )

    truncate: bool = False
    """Cut a text that is too long, in place of refusing it."""
    dimensions: int | None = Field(default=None, ge=1)
    """Keep only this many of each vector's numbers. It suits models that were trained for it."""
    prompt_name: str | None = None
    """Which of the model's own prompts goes before each text, such as "query"."""


class Embedder:
    """`encode` and then `submit` are `LanguageModel.embed`, for a caller that must not wait."""

    def __init__(self, engine: Engine, pooling: PoolingSpec) -> None:
        self.dimensions = pooling.dimensions
        self.max_tokens = engine.backend.context
        """Of one text, with its prompt and special tokens."""
        self.prompts = dict(pooling.prompts)
        self._engine = engine
        self._tokenizer = engine.tokenizer
        self._pooling = pooling

    def encode(self, texts: Sequence[Text], options: EmbedOptions) -> list[list[int]]:
        """The ids of each text. Given ids get no prompt, and bring their own special tokens."""
        self._dimensions(options)
        prompt, encoded = self._prompt(options), []
        for index, text in enumerate(texts):
            try:
                encoded.append(self._encode(text, prompt, options))
            except RequestError as error:
                problem = str(error).removeprefix("prompt ")  # as the tokenizer calls any text
                raise type(error)(f"input[{index}] {problem}", "input") from None
        return encoded

    def submit(
        self,
        encoded: list[list[int]],
        options: EmbedOptions,
        *,
        client: Hashable = None,
        cache_scope: str | None = None,
    ) -> Future[Embeddings]:
        """Queue what `encode` gave, or refuse it at once. Cancelling the future ends the work."""
        dimensions = self._dimensions(options)
        finish = partial(_finished, dimensions=dimensions, normalized=self._pooling.normalized)
        if self._engine.backend.capacity.whole_spans:
            cache_scope = None  # an encoder's keys depend on the tokens after them too
        call = EmbeddingCall(encoded, dimensions, finish, client, cache_scope)
        return self._engine.submit_texts(call)

    def _dimensions(self, options: EmbedOptions) -> int:
        if (wanted := options.dimensions or self.dimensions) > self.dimensions:
            problem = f"dimensions is {wanted}, but this model's vectors have {self.dimensions}"
            raise RequestError(problem, "dimensions")
        return wanted

    def _prompt(self, options: EmbedOptions) -> str:
        if (name := options.prompt_name) is None:
            return self._pooling.default_prompt
        if name not in self.prompts:
            known = ", ".join(self.prompts) or "none, so put any prefix in the text itself"
            raise RequestError(
                f"there is no prompt {name!r}. This model has {known}", "prompt_name"
            )
        return self.prompts[name]

    def _encode(self, text: Text, prompt: str, options: EmbedOptions) -> list[int]:
        if isinstance(text, str):
            ids, whole = self._enough_ids(prompt + text)
        elif not isinstance(text, list):
            raise RequestError(f"must be text or a list of token ids, not {type(text).__name__}")
        elif options.prompt_name is not None:
            raise RequestError("is token ids, which take no prompt_name")
        else:
            self._check_own_ids(text)
            ids, whole = text, True
        if not ids:
            raise RequestError("has no tokens")
        if len(ids) > self.max_tokens:
            if not options.truncate:
                raise ContextLengthError(
                    f"is too long: {'' if whole else 'over '}{len(ids)} tokens, and this model "
                    f"reads {self.max_tokens}. Split it, or set truncate to embed only its start"
                )
            _, closing = self._special_tokens
            ids = ids[: self.max_tokens - len(closing)] + closing
        if len(ids) > (held := self._engine.lengths.kv_tokens):
            raise ContextLengthError(
                f"has {len(ids)} tokens, and the KV cache holds {held}. "
                "Split it, or load the model with a larger kv_cache_mb"
            )
        return ids

    def _enough_ids(self, text: str) -> tuple[list[int], bool]:
        """The ids of a text, or of enough of it to pass the limit, and whether that was all."""
        enough = self.max_tokens + SETTLED_TOKENS
        size = enough * CHARACTERS_PER_TOKEN
        while len(ids := self._tokenizer.encode(text[:size])) <= enough and size < len(text):
            size *= 4
        return ids, size >= len(text)

    def _check_own_ids(self, ids: list[int]) -> None:
        """Another tokenizer's ids would give a meaningless vector. They lack the special tokens."""
        opening, closing = self._special_tokens
        start, rest = ids[: len(opening)], ids[len(opening) :]
        if ids and (start != opening or rest[len(rest) - len(closing) :] != closing):
            form = ", ".join(map(str, [*opening, "...", *closing]))
            raise RequestError(
                f"is not this model's token ids, which have the form [{form}]. Send text, or ids "
                "with those special tokens. In LangChain, set check_embedding_ctx_length=False"
            )
        self._tokenizer.check(ids, "prompt")

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        return special_tokens_around(self._tokenizer.raw, "a")


def _finished(pooled: Floats, dimensions: int, normalized: bool) -> Floats:
    vector = pooled[:dimensions]
    if not normalized:
        return vector
    length = np.sqrt(np.square(vector, dtype=np.float64).sum())
    return vector / max(float(length), 1e-12)
