"""A job as a stream of server-sent events."""

import logging
from contextlib import aclosing
from typing import Any, Protocol

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inkstream.errors import InkstreamError
from inkstream.results import Completion, Token
from inkstream_server.job import Job

logger = logging.getLogger(__name__)


class Dialect(Protocol):
    """How one API words a stream. Each method returns whole events."""

    def update(self, number: int, news: Token | Completion) -> str: ...

    def error(self, error: Exception) -> str: ...


class EventStream(Response):
    """Every event that is ready goes out in one write."""

    media_type = "text/event-stream"

    def __init__(self, job: Job, dialect: Dialect) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._job = job
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_words = ""
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with aclosing(self._job.updates()) as updates:
                async for batch in updates:
                    events = "".join([self._dialect.update(*update) for update in batch]).encode()
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except ClientDisconnect:
            return
        except Exception as error:
            if not isinstance(error, InkstreamError):
                logger.exception("A stream has failed")
            last_words = self._dialect.error(error)
        finally:
            self._job.cancel()
        await send({"type": "http.response.body", "body": last_words.encode()})


MAY_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"content": {EventStream.media_type: {"schema": {"type": "string"}}}}
}
"""The `responses` of a route that answers either with JSON or with events."""
