"""POST /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Discriminator, Field, Tag, model_validator

from inkstream.chat.messages import ChatOptions, conversation
from inkstream.errors import RequestError
from inkstream.options import GenerateOptions
from inkstream.results import Alternative, Token
from inkstream.sampling.draw import MAX_LOGPROBS
from inkstream.text.tokenizer import Tokenizer
from inkstream_server.api.bodies import Text, shape_of
from inkstream_server.api.openai.answers import Fields, answer
from inkstream_server.api.openai.requests import GenerationBody, NeutralValues, OpenAiObject
from inkstream_server.http.errors import LONGEST_QUOTED_NAME
from inkstream_server.http.streaming import MAY_STREAM
from inkstream_server.serving.service import ITEM_SIZE, CurrentService, Service

router = APIRouter()

MAX_MESSAGES = 4096


class TextPart(BaseModel, strict=True):
    type: Literal["text"]
    text: str


SwitchName = Annotated[str, Field(max_length=LONGEST_QUOTED_NAME)]
Content = Annotated[
    Text | Annotated[list[TextPart], Field(fail_fast=True), Tag("<list>")],
    Discriminator(
        shape_of,
        custom_error_type="content_type",
        custom_error_message="Input should be text or a list of text parts",
    ),
]


class Message(OpenAiObject):
    harmless = ("refusal", "annotations", "parsed")
    unsupported: ClassVar[NeutralValues] = {"tool_calls": ([],), "function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""
    """Only the assistant may leave it out."""
    name: str | None = None

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise RequestError(f"messages has a {self.role} message with no content", "messages")
        return self

    def for_template(self) -> dict[str, str]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "".join(p.text for p in content),
            **({"name": self.name} if self.name else {}),
        }


class ChatBody(GenerationBody, frozen=True):
    limit_names = ("max_completion_tokens", *GenerationBody.limit_names)
    prompt_name = "messages"

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = None
    """With no limit under any name, the answer may run to the end of the context."""
    logprobs: bool = False
    """Report each token's log-probability."""
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    """With logprobs, also report this many alternatives."""
    chat_template_kwargs: dict[SwitchName, bool] = Field(default_factory=dict)
    """Switches of the model's own template, such as Qwen3's enable_thinking."""

    @model_validator(mode="after")
    def _require_companions(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.overflow == "slide" and not self.limits:
            raise RequestError('overflow "slide" has no end, so it needs max_tokens', "max_tokens")
        return self


@router.post("/chat/completions", responses=MAY_STREAM)
async def chat(body: ChatBody, request: Request, service: CurrentService) -> Response:
    """Answer a conversation through the model's own chat template."""
    with body.errors_as_spelt():
        options = body.options(logprobs=body.top_logprobs if body.logprobs else None)
        ids = await _encode(body, request, service)
        if not body.limits:
            end = min(
                service.model.engine.lengths.context, service.model.engine.lengths.kv_tokens + 1
            )
            options = options.model_copy(update={"max_new_tokens": max(1, end - len(ids))})
        # Under a regex, a leading space is one that the client asked for.
        trim = service.chat.adds_space and body.regex is None
        job = await service.start(request, [ids], options, body.stream, choices=body.n)
        choices = [_ChatChoice(service.model.tokenizer, body.logprobs, trim) for _ in job.prompts]
        return await answer(service, body, job, choices, options.logprobs)


async def _encode(body: ChatBody, request: Request, service: Service) -> list[int]:
    if service.model.tokenizer.chat_template is None:
        raise RequestError(
            "this model has no chat template. Send it a prompt at /v1/completions", "messages"
        )
    switches = body.chat_template_kwargs
    messages = [message.for_template() for message in body.messages]
    characters = sum(len(text) for message in messages for text in message.values())

    def encode() -> list[int]:
        chat_options = ChatOptions(chat_template_kwargs={**switches})
        options = GenerateOptions(overflow=body.overflow)
        return service.chat.prepare(conversation(messages), chat_options, options).prompt

    return await service.prepare(request, characters + len(messages) * ITEM_SIZE, encode)


class _ChatChoice:
    id_prefix: ClassVar = "chatcmpl"
    whole_object: ClassVar = "chat.completion"
    chunk_object: ClassVar = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, scored: bool, trim_space: bool) -> None:
        self._tokenizer = tokenizer
        self._scored = scored
        self._trim_space = trim_space
        self._begun = False

    def whole(self, tokens: Sequence[Token]) -> Fields:
        message = {"role": "assistant", "content": self._text(tokens), "refusal": None}
        return {"message": message, "logprobs": self._logprobs(tokens)}

    def chunks(self, tokens: Sequence[Token]) -> list[Fields]:
        chunk: Fields = {"delta": {}, "logprobs": None}
        if tokens:
            chunk = {"delta": {"content": self._text(tokens)}, "logprobs": self._logprobs(tokens)}
        if self._begun:
            return [chunk]
        self._begun = True
        return [{"delta": {"role": "assistant", "content": ""}, "logprobs": None}, chunk]

    def _text(self, tokens: Sequence[Token]) -> str:
        text = "".join([token.text for token in tokens])
        if text and self._trim_space:
            self._trim_space = False
            return text.removeprefix(" ")
        return text

    def _logprobs(self, tokens: Sequence[Token]) -> Fields | None:
        if not self._scored:
            return None
        content = [
            self._entry(token) | {"top_logprobs": list(map(self._entry, token.top_logprobs or ()))}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: Token | Alternative) -> Fields:
        return {
            "token": self._tokenizer.piece(token.id),
            "logprob": token.logprob,
            "bytes": list(self._tokenizer.token_bytes(token.id)),
        }
