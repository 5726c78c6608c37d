"""Wakes waiting tasks for the engine's thread: all of a step's at once, and never too often.

A write to a socket costs several times what a token's event does, and holds the GIL that the
engine needs. So when steps come faster than their writes are worth, tokens wait to share one.
"""

import asyncio
import time
from collections import deque

WAKES_PER_SECOND = 20_000
"""A token thus waits at most 13 ms among 256 streams, and not at all among a few."""
SHORTEST_TIMER_SECONDS = 0.001


class Waker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._called = False
        self._rest_until = 0.0

    def wake(self, event: asyncio.Event) -> None:
        """Set `event` soon. Safe from any thread."""
        self._due.append(event)
        if not self._called:
            self._called = True
            self._loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        now = time.monotonic()
        if (rest := self._rest_until - now) > SHORTEST_TIMER_SECONDS:
            self._loop.call_later(rest, self._wake_all)
            return
        self._called = False
        count = len(self._due)
        self._rest_until = now + count / WAKES_PER_SECOND
        for _ in range(count):
            self._due.popleft().set()
