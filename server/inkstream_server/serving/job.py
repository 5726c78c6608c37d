"""One HTTP request's sequences in the engine, as seen from the event loop.

The engine's thread only appends to a queue, so it never waits for a client. However the request
ends, and above all when its client disconnects, whatever is unfinished is cancelled.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from inkstream.engine.meter import ending_of
from inkstream.results import Completion, Token
from inkstream_server.serving.waker import Waker

Update = tuple[int, Token | Completion]
"""A sequence's number, with its next token or its end."""


class EncodedPrompt(NamedTuple):
    ids: list[int]
    scores: list[Token]
    """If asked for, the tokens after the first. All are here before the sequence's first update."""


class Job:
    def __init__(self, receive: Receive, waker: Waker, on_end: Callable[["Job"], None]) -> None:
        self.prompts: list[EncodedPrompt] = []
        """Of each sequence."""
        self._waker = waker
        self._futures: list[Future[Completion]] = []
        self._inbox: deque[tuple[int, Token | Future[Completion]]] = deque()
        self._ready = asyncio.Event()
        self._signalled = False
        self._nudged = False
        self._on_end = on_end
        self._cause: Exception | None = None  # of the cancellation
        self._watcher = asyncio.create_task(self._cancel_on_disconnect(receive))

    def add(self, futures: list[Future[Completion]], prompts: list[EncodedPrompt]) -> None:
        """Take charge of the request's sequences. Safe from any thread."""
        self._futures, self.prompts = futures, prompts
        for number, future in enumerate(futures):
            future.add_done_callback(partial(self.post, number))
            if self._cause:
                future.cancel()
        self.raise_if_cancelled()

    def post(self, number: int, news: Token | Future[Completion]) -> None:
        """Safe from any thread. News that piles up is read in one go."""
        self._inbox.append((number, news))
        if not self._signalled:
            self._signalled = True
            self._waker.wake(self._ready)

    def nudge(self) -> None:
        """Have `updates` yield a batch, even an empty one."""
        self._nudged = True
        self._ready.set()

    def cancel(self, cause: Exception | None = None) -> None:
        """End whatever is unfinished. Whoever waits for it gets `cause`, or a disconnect."""
        self._cause = self._cause or cause or ClientDisconnect()
        self._watcher.cancel()
        for future in self._futures:
            future.cancel()
        self._on_end(self)

    def raise_if_cancelled(self) -> None:
        if self._cause:
            raise self._cause

    def summary(self) -> dict[str, object]:
        """For the log. Only a sequence that has finished reports its new tokens."""
        endings = {future: ending_of(future) for future in list(self._futures) if future.done()}
        finished = [future for future, end in endings.items() if end not in ("cancelled", "error")]
        return {
            "prompt_tokens": sum(len(prompt.ids) for prompt in self.prompts),
            "completion_tokens": sum(len(future.result().tokens) for future in finished),
            "finish": ",".join(sorted(set(endings.values()))) or "-",
        }

    async def updates(self) -> AsyncGenerator[list[Update], None]:
        """Batches of news until every sequence has ended. One's error is raised, and ends all."""
        unfinished = len(self._futures)
        try:
            while unfinished:
                await self._ready.wait()
                self._ready.clear()
                self._signalled = False
                batch: list[Update] = []
                for _ in range(len(self._inbox)):
                    number, news = self._inbox.popleft()
                    if isinstance(news, Token):
                        batch.append((number, news))
                    elif error := self._cause if news.cancelled() else news.exception():
                        if batch:
                            yield batch
                        raise error
                    else:
                        batch.append((number, news.result()))
                        unfinished -= 1
                if batch or self._nudged:
                    self._nudged = False
                    yield batch
        finally:
            self.cancel()

    async def completions(self) -> list[Completion]:
        """Wait for the end of every sequence."""
        async with aclosing(self.updates()) as updates:
            async for _ in updates:
                pass
        return [future.result() for future in self._futures]

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.cancel()
