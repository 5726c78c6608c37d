"""A job as a stream of server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inkstream.chat.replies import Delta, Reply
from inkstream.results import Completion, Token
from inkstream_server.http.errors import HttpError, error_body
from inkstream_server.http.request_log import note_failure
from inkstream_server.http.wire import LONGEST_WRITE, body_part, event
from inkstream_server.serving.chat_job import ChatJob
from inkstream_server.serving.generation_job import GenerationJob
from inkstream_server.settings import HEARTBEAT_SECONDS

HEARTBEAT = b": keep-alive\n\n"


class Events(ABC):
    """How one API words a stream. Each method returns whole events, or none."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def update(self, number: int, news: Token | Completion) -> bytes:
        """For the next token of a sequence, or for its end."""

    def error(self, error: HttpError) -> bytes:
        """The last event of a stream that fails."""
        return event(error_body(error))


class EventStream(Response):
    """Every event that is ready goes out in one write. A silent stream gets comments."""

    media_type = "text/event-stream"

    def __init__(self, job: GenerationJob, events: Events) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._job = job
        self._events = events
        self._loop = asyncio.get_running_loop()
        self._written_at = self._loop.time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unsent, update = bytearray(), self._events.update
        self._watch_for_silence()
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if opening := self._events.opening():
                await send(body_part(opening))
            async with aclosing(self._job.updates()) as updates:
                async for batch in updates:
                    for number, news in batch:
                        if len(unsent) > LONGEST_WRITE:  # a backlog must not hold up other streams
                            await send(body_part(bytes(unsent)))
                            await asyncio.sleep(0)
                            unsent.clear()
                        unsent += update(number, news)
                    now = self._loop.time()
                    if unsent or not batch or now - self._written_at >= HEARTBEAT_SECONDS:
                        self._written_at = now
                        await send(body_part(bytes(unsent) or HEARTBEAT))
                        unsent.clear()
        except Exception as error:
            unsent += self._events.error(note_failure(scope, error))
        finally:
            self._timer.cancel()
            self._job.cancel()
        await send(body_part(bytes(unsent), more=False))

    def _watch_for_silence(self) -> None:
        """One timer that tokens never touch: when it fires, it works out when to fire next."""
        remaining = self._written_at + HEARTBEAT_SECONDS - self._loop.time()
        if remaining <= 0:
            self._job.nudge()
            remaining = HEARTBEAT_SECONDS
        self._timer = self._loop.call_later(remaining, self._watch_for_silence)


class ChatEvents(Events):
    """A dialect words the `opening`, each `delta`, each choice's `ending`, and an `error`."""

    def __init__(self, chat: ChatJob) -> None:
        self.chat = chat

    @abstractmethod
    def delta(self, choice: int, delta: Delta) -> bytes: ...

    @abstractmethod
    def ending(self, choice: int, reply: Reply) -> bytes: ...

    def update(self, number: int, news: Token | Completion) -> bytes:
        deltas, reply = self.chat.read(number, news)
        events = b"".join([self.delta(number, delta) for delta in deltas])
        return events + self.ending(number, reply) if reply else events

    def response(self) -> EventStream:
        return EventStream(self.chat.job, self)


_EVENT_SCHEMA = {
    "type": "object",
    "description": "Each event of the stream.",
    "properties": {"event": {"type": "string"}, "data": {"type": "string"}},
    "required": ["data"],
}
MAY_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"content": {EventStream.media_type: {"schema": _EVENT_SCHEMA}}}
}
"""The `responses` of a route that answers either with JSON or with events."""
