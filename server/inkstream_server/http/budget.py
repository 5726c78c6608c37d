"""Bounds the memory that requests hold: their bodies, their prompts and their answers.

Each request has a `Lease`, from its first byte to the last one of its response. Sizes are
estimates of what Python's objects take, and bench/memory.py checks them against the process.
"""

import asyncio
import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from inkstream.errors import RequestError
from inkstream.memory import IDLE_SECONDS, release_free_memory
from inkstream_server.http.errors import try_again
from inkstream_server.settings import MAX_HELD_BYTES, MAX_REQUEST_BYTES, SMALL_REQUEST_BYTES

Part = Literal["body", "answer"]


class Budget:
    """Used on the event loop only."""

    def __init__(self, keys: int) -> None:
        self.held: Counter[str] = Counter()
        """Bytes, by API key."""
        self._keys = max(1, keys)
        self._leases = 0
        self._needs_trim = False
        self._trim_timer: asyncio.TimerHandle | None = None

    @contextmanager
    def lease(self, key: str) -> Iterator["Lease"]:
        lease = Lease(self, key)
        self._leases += 1
        if self._trim_timer:
            self._trim_timer.cancel()
        try:
            yield lease
        finally:
            self._needs_trim |= lease.was_large
            lease.close()
            self._leases -= 1
            if self._needs_trim and not self._leases:
                self._trim_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._trim)

    def has_room(self, key: str) -> bool:
        """A key may always fill its equal share, so that no other key can shut it out."""
        return min(self.held.total(), self.held[key] * self._keys) <= MAX_HELD_BYTES

    def _trim(self) -> None:
        self._needs_trim = False
        gc.collect()  # an error's traceback keeps its request in a cycle
        asyncio.get_running_loop().run_in_executor(None, release_free_memory)


class Lease:
    def __init__(self, budget: Budget, key: str) -> None:
        self.size = 0
        self.was_large = False
        self._budget = budget
        self._held = budget.held
        self._key = key
        self._parts: dict[Part, int] = {"body": 0, "answer": 0}

    def hold(self, part: Part, size: int) -> None:
        self.resize(part, size)
        self.check()

    def resize(self, part: Part, size: int) -> None:
        growth, self._parts[part] = size - self._parts[part], size
        self.size += growth
        self.was_large |= self.size > SMALL_REQUEST_BYTES
        self._held[self._key] += growth

    def close(self) -> None:
        self._held[self._key] -= self.size
        self._held = Counter()  # a job can outlive its request for a moment, and no longer counts

    def check(self) -> None:
        """Small requests always pass, so that a crowd of large ones cannot shut everyone out."""
        if self.size <= SMALL_REQUEST_BYTES:
            return
        if self.size > MAX_REQUEST_BYTES:
            raise RequestError(
                f"the request and its answer need more than the limit of {MAX_REQUEST_BYTES >> 20} "
                "MiB of memory. Split it, or ask for fewer tokens or logprobs"
            )
        if not self._budget.has_room(self._key):
            raise try_again("the server holds too many large requests. Try again shortly")
