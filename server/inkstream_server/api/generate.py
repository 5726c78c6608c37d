"""POST /generate."""

from typing import Literal

from fastapi import APIRouter, Request, Response

from inkstream.options import GenerateOptions
from inkstream.results import Completion, Token
from inkstream_server.api.bodies import Body, TextOrIds
from inkstream_server.http.errors import as_http_error
from inkstream_server.http.streaming import MAY_STREAM, EventStream
from inkstream_server.http.wire import JsonResponse, event, to_json
from inkstream_server.serving.service import CurrentService

router = APIRouter()


class GenerateBody(Body, GenerateOptions, frozen=True):
    prompt: TextOrIds
    """Text, or a list of token ids. An empty one starts from the beginning-of-text token."""
    stream: bool | None = None
    """Answer with server-sent events. Left out, `Accept: text/event-stream` asks for them."""
    overflow: Literal["error", "slide", "stop"] = "error"
    """When prompt and output exceed the context: refuse, or keep the newest tokens that fit."""


class Events:
    """One `token` event for each token, and then exactly one `done` or `error`."""

    def update(self, number: int, news: Token | Completion) -> str:
        if isinstance(news, Token):
            if news.logprob is None:  # the usual event, at a fraction of the encoder's cost
                return event(f'{{"id": {news.id}, "text": {to_json(news.text)}}}', "token")
            return event(to_json(news), "token")
        summary = {name: getattr(news, name) for name in ("text", "finish_reason", "seed", "usage")}
        return event(to_json(summary), "done")

    def error(self, error: Exception) -> str:
        return event(to_json(as_http_error(error).body), "error")


@router.post("/generate", response_model=Completion, responses=MAY_STREAM)
async def generate(body: GenerateBody, request: Request, service: CurrentService) -> Response:
    """Continue a prompt, as one JSON object or as a stream of events."""
    accepts_events = EventStream.media_type in request.headers.get("accept", "")
    stream = accepts_events if body.stream is None else body.stream
    job = await service.start(request, [body.prompt], body, stream)
    if stream:
        return EventStream(job, Events())
    (completion,) = await job.completions()
    return JsonResponse(completion)
