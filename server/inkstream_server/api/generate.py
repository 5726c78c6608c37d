"""POST /generate."""

from fastapi import APIRouter, Request, Response
from msgspec import Raw, Struct

from inkstream.results import Alternative, Completion, Token
from inkstream.text.tokenizer import Tokenizer
from inkstream_server.api.bodies import OptionsBody, TextOrIds
from inkstream_server.api.streaming import MAY_STREAM, Events, EventStream
from inkstream_server.http.errors import HttpError, error_body
from inkstream_server.http.wire import JsonResponse, encode, event
from inkstream_server.serving.catalog import Models
from inkstream_server.serving.workers import off_loop

router = APIRouter()


class GenerateBody(OptionsBody):
    prompt: TextOrIds
    """Text, or a list of token ids. An empty one starts from the beginning-of-text token."""
    stream: bool | None = None
    """Answer with server-sent events. Left out, `Accept: text/event-stream` asks for them."""


class _PlainToken(Struct, gc=False):
    id: int
    text: str


def _token(token: Token, tokenizer: Tokenizer) -> object:
    if token.logprob is None:
        return _PlainToken(token.id, token.text)
    top = [_scored(other, tokenizer) for other in token.top_logprobs or ()]
    return _scored(token, tokenizer) | {"top_logprobs": top}


def _scored(token: Token | Alternative, tokenizer: Tokenizer) -> dict[str, object]:
    data = list(tokenizer.token_bytes(token.id))
    return {"id": token.id, "text": token.text, "bytes": data, "logprob": token.logprob}


def _summary(end: Completion) -> dict[str, object]:
    return {name: getattr(end, name) for name in ("text", "finish_reason", "seed", "usage")}


class TokenEvents(Events):
    """One `token` event for each token, and then exactly one `done` or `error`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def update(self, number: int, news: Token | Completion) -> bytes:
        if isinstance(news, Token):
            if news.logprob is None:  # the usual event, at half the cost of the general way
                return b"event: token\ndata: %b\n\n" % encode(_PlainToken(news.id, news.text))
            return event(_token(news, self._tokenizer), b"token")
        return event(_summary(news), b"done")

    def error(self, error: HttpError) -> bytes:
        return event(error_body(error), b"error")


@router.post("/generate", response_model=Completion, responses=MAY_STREAM)
async def generate(body: GenerateBody, request: Request, models: Models) -> Response:
    """Continue a prompt, as one JSON object or as a stream of events."""
    service = models.choose(request, body.model, "generate")
    accepts_events = EventStream.media_type in request.headers.get("accept", "")
    stream = accepts_events if body.stream is None else body.stream
    job = await service.generate(request, "generate", [body.prompt], body.given(), stream=stream)
    if stream:
        return EventStream(job, TokenEvents(service.tokenizer))
    (completion,) = await job.completions()

    def write() -> Response:
        tokens = [Raw(encode(_token(token, service.tokenizer))) for token in completion.tokens]
        return JsonResponse({"text": completion.text, "tokens": tokens} | _summary(completion))

    return await off_loop(job.answer_size, write)
