"""POST /v1/chat/completions."""

from typing import Annotated, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from inkstream.chat.messages import ChatOptions, Messages
from inkstream.chat.replies import (
    ArgumentsDelta,
    CallStart,
    Delta,
    ReasoningDelta,
    Reply,
    ScoredToken,
    TextDelta,
)
from inkstream.errors import RequestError
from inkstream.options import MAX_LOGPROBS, WHOLE
from inkstream.text.tokenizer import Tokenizer
from inkstream_server.api.bodies import Fields
from inkstream_server.api.openai.answers import Envelope, scored_entries
from inkstream_server.api.openai.requests import GenerationBody
from inkstream_server.api.streaming import MAY_STREAM, ChatEvents
from inkstream_server.http.errors import spell_params
from inkstream_server.serving.catalog import Models
from inkstream_server.serving.chat_job import ChatJob
from inkstream_server.serving.workers import off_loop

router = APIRouter()


class ChatBody(GenerationBody, ChatOptions):
    messages: Messages
    logprobs: bool = False
    """Report the log-probability of each token of the content."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE] = 0
    """With logprobs, also report this many alternatives."""

    @model_validator(mode="after")
    def _require_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    def given(self) -> Fields:
        given = super().given()
        if "logprobs" in given:
            given["logprobs"] = self.top_logprobs if self.logprobs else None
        return given

    def chat_options(self) -> ChatOptions:
        names = self.model_fields_set & ChatOptions.model_fields.keys()
        return ChatOptions(**{name: getattr(self, name) for name in names})


@router.post("/chat/completions", responses=MAY_STREAM)
async def complete_chat(body: ChatBody, request: Request, models: Models) -> Response:
    """Answer a conversation through the model's own chat template."""
    service = models.choose(request, body.model, "chat")
    spell_params(request, body.params() | {"prompt": "messages"})
    chat = await service.chat(
        request,
        body.messages,
        body.chat_options(),
        body.given(),
        stream=body.stream,
        choices=body.n,
    )
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    envelope = Envelope("chatcmpl", kind, service.name, body, body.n)
    if body.stream:
        return _Chunks(chat, envelope, service.tokenizer).response()
    replies = await chat.replies()
    choices = (_choice(reply, service.tokenizer) for reply in replies)
    return await off_loop(chat.job.answer_size, lambda: envelope.whole(choices, replies))


def _choice(reply: Reply, tokenizer: Tokenizer) -> Fields:
    message: Fields = {"role": "assistant", "content": reply.text, "refusal": None}
    if reply.reasoning is not None:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [call.model_dump() for call in reply.tool_calls]
    return {"message": message, "logprobs": _logprobs(reply.logprobs, tokenizer)}


def _logprobs(tokens: list[ScoredToken] | None, tokenizer: Tokenizer) -> Fields | None:
    if tokens is None:
        return None
    return {"content": scored_entries(tokens, tokenizer), "refusal": None}


class _Chunks(ChatEvents):
    def __init__(self, chat: ChatJob, envelope: Envelope, tokenizer: Tokenizer) -> None:
        super().__init__(chat)
        self._envelope = envelope
        self._tokenizer = tokenizer
        self._begun: set[int] = set()

    def delta(self, choice: int, delta: Delta) -> bytes:
        fields: Fields
        logprobs = None
        match delta:
            case TextDelta():
                fields = {"content": delta.text}
                logprobs = _logprobs(delta.logprobs or None, self._tokenizer)
            case ReasoningDelta():
                fields = {"reasoning_content": delta.text}
            case CallStart():
                call = {"index": delta.index, "id": delta.id, "type": "function"}
                fields = {
                    "tool_calls": [call | {"function": {"name": delta.name, "arguments": ""}}]
                }
            case ArgumentsDelta():
                call = {"index": delta.index, "function": {"arguments": delta.text}}
                fields = {"tool_calls": [call]}
        chunk = {"delta": fields, "logprobs": logprobs}
        return self._begin(choice) + self._envelope.chunk(choice, chunk)

    def ending(self, choice: int, reply: Reply) -> bytes:
        chunk: Fields = {"delta": {}, "logprobs": None}
        return self._begin(choice) + self._envelope.last_chunk(choice, chunk, reply)

    def _begin(self, choice: int) -> bytes:
        """The role goes out with a choice's first news, since clients time the first chunk."""
        if choice in self._begun:
            return b""
        self._begun.add(choice)
        role = {"role": "assistant", "content": ""}
        return self._envelope.chunk(choice, {"delta": role, "logprobs": None})
