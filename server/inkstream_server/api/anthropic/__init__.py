"""Anthropic's Messages API, as a translation onto the same call that chat completions make."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from inkstream_server.api.anthropic.answers import Answer, MessageEvents
from inkstream_server.api.anthropic.errors import MessagesError, error_body
from inkstream_server.api.anthropic.requests import MessagesBody
from inkstream_server.api.streaming import MAY_STREAM
from inkstream_server.http.errors import Dialect, spell_params
from inkstream_server.http.wire import JsonResponse
from inkstream_server.serving.catalog import Models
from inkstream_server.serving.workers import off_loop

DIALECT = Dialect("/v1/messages", invalid_status=400, error_body=error_body)

router = APIRouter(
    prefix=DIALECT.prefix,
    responses={
        "4XX": {"model": MessagesError, "description": "The request is refused"},
        503: {"model": MessagesError, "description": "The server cannot take requests"},
    },
)


class TokenCount(BaseModel):
    input_tokens: int


@router.post("", responses=MAY_STREAM)
async def create_message(body: MessagesBody, request: Request, models: Models) -> Response:
    """Answer a conversation as Anthropic's Messages API does."""
    service = models.choose(request, body.model, "chat")
    spell_params(request, body.params())
    chat = await service.chat(request, *body.conversation(), body.given(), stream=body.stream)
    answer = Answer(service.name, body, chat)
    if body.stream:
        return MessageEvents(chat, answer).response()
    (end,) = await chat.job.completions()
    return await off_loop(chat.job.answer_size, lambda: JsonResponse(answer.finished(end)))


@router.post("/count_tokens")
async def count_tokens(body: MessagesBody, request: Request, models: Models) -> TokenCount:
    """Count the tokens of the prompt that /v1/messages would make of this body."""
    service = models.choose(request, body.model, "chat")
    spell_params(request, body.params())
    return TokenCount(input_tokens=await service.count_chat_tokens(request, *body.conversation()))
