"""The unfinished jobs of all of a server's models, and the threads that prepare them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastapi import Request

from inkstream_server.http.errors import HttpError
from inkstream_server.serving.job import Job, end_oversized
from inkstream_server.serving.waker import Waker
from inkstream_server.serving.workers import Workers

AnyJob = TypeVar("AnyJob", bound=Job[Any])


class Jobs:
    """Made, used and closed on the event loop."""

    def __init__(self) -> None:
        self.workers = Workers()
        self._waker = Waker()
        self._unfinished: set[Job[Any]] = set()
        self._draining = False
        self._drained = asyncio.Event()

    def __len__(self) -> int:
        return len(self._unfinished)

    def new(self, kind: type[AnyJob], request: Request) -> AnyJob:
        self.check_open()
        job = kind(request, self._waker, self._forget)
        self._unfinished.add(job)
        return job

    @contextmanager
    def starting(self, kind: type[AnyJob], request: Request) -> Iterator[AnyJob]:
        """A job that outlives the block, unless that fails."""
        job = request.state.job = self.new(kind, request)
        try:
            yield job
        except BaseException:
            job.cancel()
            raise

    def check_open(self) -> None:
        if self._draining:
            raise HttpError(503, "the server is shutting down")

    async def drain(self) -> None:
        """Refuse new work, and wait until the rest has finished or `end_all` has ended it."""
        self._draining = True
        if self._unfinished:
            await self._drained.wait()

    def end_oversized(self) -> None:
        end_oversized(self._unfinished)

    def end_all(self) -> None:
        for job in list(self._unfinished):
            job.cancel(HttpError(503, "the server has shut down before the answer was complete"))

    def close(self) -> None:
        self.workers.close()

    def _forget(self, job: Job[Any]) -> None:
        self._unfinished.discard(job)
        if self._draining and not self._unfinished:
            self._drained.set()
