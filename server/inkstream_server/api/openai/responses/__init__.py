"""POST /v1/responses."""

from fastapi import APIRouter, Request, Response

from inkstream_server.api.openai.responses.answers import Answer, ResponseEvents, echo_of
from inkstream_server.api.openai.responses.requests import ResponsesBody
from inkstream_server.api.streaming import MAY_STREAM
from inkstream_server.http.errors import spell_params
from inkstream_server.http.wire import JsonResponse
from inkstream_server.serving.catalog import Models
from inkstream_server.serving.workers import off_loop

router = APIRouter()


@router.post("/responses", responses=MAY_STREAM)
async def create_response(body: ResponsesBody, request: Request, models: Models) -> Response:
    """Answer a conversation as OpenAI's Responses API does. Nothing is stored."""
    spell_params(request, body.params())
    service = models.choose(request, body.model, "chat")
    echo = echo_of(body)
    chat = await service.chat(request, *body.conversation(), body.given(), stream=body.stream)
    answer = Answer(service.name, echo, chat.job.options, service.tokenizer)
    if body.stream:
        return ResponseEvents(chat, answer).response()
    (reply,) = await chat.replies()
    return await off_loop(chat.job.answer_size, lambda: JsonResponse(answer.finished(reply)))
