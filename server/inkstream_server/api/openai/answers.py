"""What the answers of completions and chat share: choices in an envelope, whole or in chunks."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol
from uuid import uuid4

from fastapi import Response

from inkstream.errors import RequestError
from inkstream.results import Completion, Token
from inkstream_server.api.openai.requests import GenerationBody
from inkstream_server.http.errors import as_http_error
from inkstream_server.http.streaming import EventStream
from inkstream_server.http.wire import JsonResponse, event, to_json
from inkstream_server.serving.job import Job
from inkstream_server.serving.service import LONGEST_INLINE_INPUT, Service

Fields = dict[str, Any]

FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length"}


class Choice(Protocol):
    """How a route words one sequence: either `whole`, or in successive `chunks`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def whole(self, tokens: Sequence[Token]) -> Fields: ...

    def chunks(self, tokens: Sequence[Token]) -> list[Fields]: ...


async def answer(
    service: Service,
    body: GenerationBody,
    job: Job,
    choices: Sequence[Choice],
    logprobs: int | None,
) -> Response:
    """The response to a job, which has one of `choices` for each of its sequences."""
    kind = choices[0]
    envelope = {
        "id": f"{kind.id_prefix}-{uuid4().hex}",
        "object": kind.chunk_object if body.stream else kind.whole_object,
        "created": int(time.time()),
        "model": service.model.name,
    }
    opening = to_json(envelope).removesuffix("}") + ', "choices": ['
    if body.stream:
        return EventStream(job, _Chunks(opening, body, choices))
    completions = await job.completions()

    def write() -> Response:
        # One choice at a time, as encoding holds the GIL.
        written = ", ".join(
            to_json(choices[index].whole(completion.tokens) | _ending(index, completion))
            for index, completion in enumerate(completions)
        )
        content = opening + written + _closing(completions, body.n)
        return Response(content, media_type=JsonResponse.media_type)

    size = sum(each.usage.prompt_tokens + len(each.tokens) for each in completions)
    is_small = size * (1 + (logprobs or 0)) <= LONGEST_INLINE_INPUT
    return write() if is_small else await asyncio.to_thread(write)


class _Chunks:
    """A chunk for each token and for each choice's end, then the usage if asked, then `[DONE]`."""

    def __init__(self, opening: str, body: GenerationBody, choices: Sequence[Choice]) -> None:
        self._opening = opening
        self._body = body
        self._choices = choices
        self._ended: dict[int, Completion] = {}

    def update(self, number: int, news: Token | Completion) -> str:
        if isinstance(news, Token):
            return self._events(number, self._choices[number].chunks((news,)))
        *earlier, last = self._choices[number].chunks(())
        events = self._events(number, [*earlier, last | _ending(number, news)])
        self._ended[number] = news
        if len(self._ended) < len(self._choices):
            return events
        if self._body.stream_options.include_usage:
            completions = [self._ended[index] for index in sorted(self._ended)]
            events += event(self._opening + _closing(completions, self._body.n))
        return events + event("[DONE]")

    def error(self, error: Exception) -> str:
        if isinstance(error, RequestError):
            error = self._body.as_spelt(error)
        return event(to_json(as_http_error(error).body))

    def _events(self, index: int, chunks: list[Fields]) -> str:
        events = ""
        for chunk in chunks:
            choice = to_json({"index": index, "finish_reason": None, **chunk})
            events += event(f"{self._opening}{choice}]}}")
        return events


def _ending(index: int, completion: Completion) -> Fields:
    reason = FINISH_REASONS[completion.finish_reason]
    return {"index": index, "finish_reason": reason, "seed": completion.seed}


def _closing(completions: list[Completion], choices_per_prompt: int) -> str:
    """The usage, in which a prompt counts once however many choices it has."""
    prompts = [completion.usage for completion in completions[::choices_per_prompt]]
    read = sum(usage.prompt_tokens for usage in prompts)
    generated = sum(completion.usage.completion_tokens for completion in completions)
    total = {
        "prompt_tokens": read,
        "completion_tokens": generated,
        "total_tokens": read + generated,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
    }
    return f'], "usage": {to_json(total)}}}'
