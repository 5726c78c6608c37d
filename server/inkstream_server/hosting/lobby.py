"""Connections that have no request in hand. They give way when file descriptors run short."""

import asyncio
import logging
import math
import resource
import time

logger = logging.getLogger(__name__)

MAX_FILES = 65_536
"""The soft limit is raised no further, since each connection also takes memory."""
SPARE_FILES = 64
"""For the process's other files, and for connections that are accepted in one burst."""
WARNING_SECONDS = 60


def raise_file_limit() -> int:
    """Raise the soft limit on open files, which is often 1,024, and return it."""
    soft, hard = (
        MAX_FILES if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (wanted := min(hard, MAX_FILES)):
        _, kept = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, kept))
    return max(soft, wanted)


class Lobby:
    def __init__(self, file_limit: int) -> None:
        self._file_limit = file_limit
        self._timers: dict[asyncio.Transport, asyncio.TimerHandle] = {}  # the oldest comes first
        self._warned_at = -math.inf

    def enter(self, transport: asyncio.Transport, seconds: float) -> None:
        """Close this connection after `seconds`, unless it leaves or enters again."""
        self.leave(transport)
        self._timers[transport] = asyncio.get_running_loop().call_later(seconds, transport.close)

    def leave(self, transport: asyncio.Transport) -> None:
        if timer := self._timers.pop(transport, None):
            timer.cancel()

    def make_room(self, connections: int) -> None:
        """Near the limit, a new connection takes the place of the one that has waited longest."""
        if connections <= self._file_limit - SPARE_FILES:
            return
        if time.monotonic() - self._warned_at > WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "Running out of file descriptors: %d connections are open, and the limit is %d. "
                "Idle ones are being closed. Raise it with ulimit -n",
                *(connections, self._file_limit),
            )
        if oldest := next(iter(self._timers), None):
            self.leave(oldest)
            oldest.close()
