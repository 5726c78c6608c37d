"""A job as a stream of server-sent events."""

import asyncio
from contextlib import aclosing
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from inkstream.results import Completion, Token
from inkstream_server.http.request_log import note_failure
from inkstream_server.serving.job import Job
from inkstream_server.settings import HEARTBEAT_SECONDS

KEEP_ALIVE = ": keep-alive\n\n"
LONGEST_WRITE = 64 * 2**10
"""A backlog goes out in pieces of about this size, and other streams are served between them."""


class Dialect(Protocol):
    """How one API words a stream. Each method returns whole events."""

    def update(self, number: int, news: Token | Completion) -> str: ...

    def error(self, error: Exception) -> str: ...


class EventStream(Response):
    """Every event that is ready goes out in one write. A silent stream gets comments."""

    media_type = "text/event-stream"

    def __init__(self, job: Job, dialect: Dialect) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._job = job
        self._dialect = dialect
        self._loop = asyncio.get_running_loop()
        self._written_at = self._loop.time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_words = ""
        self._keep_alive()
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with aclosing(self._job.updates()) as updates:
                async for batch in updates:
                    events = "" if batch else KEEP_ALIVE
                    for number, news in batch:
                        if len(events) > LONGEST_WRITE:
                            await send(_part(events))
                            await asyncio.sleep(0)
                            events = ""
                        events += self._dialect.update(number, news)
                    self._written_at = self._loop.time()
                    await send(_part(events))
        except Exception as error:
            note_failure(scope, error)
            last_words = self._dialect.error(error)
        finally:
            self._timer.cancel()
            self._job.cancel()
        await send({"type": "http.response.body", "body": last_words.encode()})

    def _keep_alive(self) -> None:
        """One timer that tokens never touch: when it fires, it works out when to fire next."""
        remaining = self._written_at + HEARTBEAT_SECONDS - self._loop.time()
        if remaining <= 0:
            self._job.nudge()
            remaining = HEARTBEAT_SECONDS
        self._timer = self._loop.call_later(remaining, self._keep_alive)


def _part(events: str) -> Message:
    return {"type": "http.response.body", "body": events.encode(), "more_body": True}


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
