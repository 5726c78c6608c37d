"""Threads for work that would pause the event loop: tokenizing, rendering and compiling.

Inputs are sorted by size into lanes, so a short one never waits behind a long one. Each lane
tokenizes one input at a time, since that takes far more memory than the text. Within a lane, each
pair of a model and an API key has its turn.
"""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

LONGEST_INLINE_INPUT = 2048
"""In characters or tokens. Work on anything longer would pause the streams."""
LANE_LIMITS = (2**15, 2**19)
"""The longest input of each lane but the last."""
COMPILERS = 2


class Lane:
    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads)
        self._free = threads
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}  # the next key comes first

    async def run(self, key: Hashable, work: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._waiting.setdefault(key, deque()).append(turn)
        self._start_next()
        try:
            await turn
            return await loop.run_in_executor(self._executor, work)
        finally:
            if not turn.cancelled():
                self._free += 1
                if key in self._waiting:  # it goes behind the keys that came while it worked
                    self._waiting[key] = self._waiting.pop(key)
                self._start_next()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _start_next(self) -> None:
        while self._free and self._waiting:
            key = next(iter(self._waiting))
            turns = self._waiting.pop(key)
            if not (turn := turns.popleft()).cancelled():
                self._free -= 1
                turn.set_result(None)
            if turns:
                self._waiting[key] = turns


class Workers:
    def __init__(self) -> None:
        self._by_size = [Lane(1) for _ in range(len(LANE_LIMITS) + 1)]
        self._compilers = Lane(COMPILERS)

    def lane_for(self, size: int, compiles: bool = False) -> Lane | None:
        """None for work that is quicker to do on the spot. Even a short grammar can be slow."""
        if compiles and size <= LANE_LIMITS[0]:
            return self._compilers
        if size <= LONGEST_INLINE_INPUT:
            return None
        return self._by_size[bisect_left(LANE_LIMITS, size)]

    def close(self) -> None:
        for lane in (*self._by_size, self._compilers):
            lane.close()


async def off_loop(size: int, work: Callable[[], Result]) -> Result:
    """For wording a finished answer, which waits in no lane."""
    return work() if size <= LONGEST_INLINE_INPUT else await asyncio.to_thread(work)
