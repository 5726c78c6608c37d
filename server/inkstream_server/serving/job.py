"""One HTTP request's work in an engine, as seen from the event loop.

However the request ends, and above all when its client disconnects, whatever is unfinished is
cancelled.
"""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from inkstream.errors import RequestError
from inkstream_server.http.budget import Lease
from inkstream_server.http.errors import HttpError
from inkstream_server.serving.waker import Waker

Result = TypeVar("Result")

ID_BYTES = 48
"""What Python's objects and the answer's JSON take for each token id."""


class Job(Generic[Result]):
    """As it is, it suits work that never reaches an engine, such as tokenizing."""

    def __init__(
        self, request: Request, waker: Waker, on_end: Callable[["Job[Result]"], None]
    ) -> None:
        self.key: str = request.user
        self.lease: Lease = request.state.lease
        self.body_size: int = request.state.body_size
        self._waker = waker
        self._ready = asyncio.Event()
        self._futures: list[Future[Result]] = []
        self._on_end = on_end
        self._cause: Exception | None = None  # of the cancellation
        self._watcher = asyncio.create_task(self._cancel_on_disconnect(request.receive))

    @property
    def grown_bytes(self) -> int | None:
        """The memory that a growing answer holds so far. None if it was counted beforehand."""
        return None

    def add(self, futures: list[Future[Result]]) -> None:
        """Take charge of what has been submitted. Safe from any thread."""
        self._futures = futures
        for number, future in enumerate(futures):
            future.add_done_callback(partial(self.post, number))
            if self._cause:
                future.cancel()
        self.raise_if_cancelled()

    def post(self, number: int, news: Future[Result]) -> None:
        """Safe from any thread."""
        self._waker.wake(self._ready)

    def cancel(self, cause: Exception | None = None) -> None:
        """End whatever is unfinished. Whoever waits for it gets `cause`, or a disconnect."""
        self._cause = self._cause or cause or ClientDisconnect()
        self._watcher.cancel()
        for future in self._futures:
            future.cancel()
        self._on_end(self)

    def close(self) -> None:
        self.cancel()

    def raise_if_cancelled(self) -> None:
        if self._cause:
            raise self._cause

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.cancel()


def end_oversized(jobs: Collection[Job[Any]]) -> None:
    """Account for the answers as they now stand, and end the largest until the rest fit.

    Reserving room for the longest possible answer instead would turn most chats away for nothing.
    """
    growing = {job: size for job in jobs if (size := job.grown_bytes) is not None}
    for job, size in growing.items():
        job.lease.resize("answer", size)
    for job in sorted(growing, key=lambda job: job.lease.size, reverse=True):
        try:
            job.lease.check()
        except (HttpError, RequestError) as error:
            job.lease.resize("answer", 0)
            job.cancel(error)
