"""Fits the number of threads at work to the cores that other programs leave free.

A thread that loses its core in the middle of a task holds up the whole team, so under a busy
neighbour fewer threads are faster. Linux counts how long each thread has waited for a core, and
how long each core has been idle. The first shrinks the team, and the second lets it grow again.
Results never depend on the number of threads.
"""

import math
import os
import time
from collections.abc import Iterable
from pathlib import Path

REVIEW_SECONDS = 0.1
"""The time spent in steps between two reviews. It spans many of the scheduler's time slices."""

TOLERATED_WAIT = 0.4
"""In cores. A thread that shares its core with a busy program waits for half of one."""

TOLERATED_WAIT_AFTER_FALSE_ALARM = 0.9
FALSE_ALARM_REVIEWS = 100
"""The server's own event loop and local clients cause waits too, but only in short bursts.

The core that is given up for them falls idle at once, which shows that the team should keep it.
"""

IDLE_ENOUGH = 0.65
"""In cores. A thread that is added with this much room waits less than is tolerated."""

REVIEWS_BEFORE_RETRYING = 200
"""Idle time can hide room, as under a neighbour of low priority. So a full team is tried anyway."""


class Governor:
    def __init__(self, most: int) -> None:
        self.threads = self._most = most
        self._waited: dict[int, float] = {}
        self._idle = 0.0
        self._reviewed_at = time.monotonic()
        self._reviews_at_this_size = 0
        self._has_just_shrunk = False
        self._lenient_reviews = 0

    def review(self, thread_ids: Iterable[int], busy_seconds: float) -> int:
        """How many threads to go on with, after these have been in steps for `busy_seconds`."""
        now, waited = time.monotonic(), {thread: waited_seconds(thread) for thread in thread_ids}
        elapsed = now - self._reviewed_at
        waits = sum(total - self._waited.get(thread, total) for thread, total in waited.items())
        self._reviewed_at, self._waited = now, waited
        self._reviews_at_this_size += 1

        tolerated = TOLERATED_WAIT_AFTER_FALSE_ALARM if self._lenient_reviews else TOLERATED_WAIT
        too_many = max(0, math.ceil(waits / busy_seconds - tolerated))
        threads = max(1, self.threads - too_many)
        if threads < self._most:
            idle, self._idle = self._idle, idle_seconds()
            if threads == self.threads:
                our_pauses = threads * (elapsed - busy_seconds)
                threads += self._room((self._idle - idle - our_pauses) / elapsed)
        false_alarm = self._has_just_shrunk and threads == self._most
        self._lenient_reviews = (
            FALSE_ALARM_REVIEWS if false_alarm else max(0, self._lenient_reviews - 1)
        )
        self._has_just_shrunk = threads < self.threads
        if threads != self.threads:
            self.threads, self._reviews_at_this_size = threads, 0
        return threads

    def _room(self, idle_cores: float) -> int:
        missing = self._most - self.threads
        if self._reviews_at_this_size >= REVIEWS_BEFORE_RETRYING:
            return missing
        return max(0, min(missing, math.floor(idle_cores + 1 - IDLE_ENOUGH)))


def waited_seconds(thread_id: int) -> float:
    """How long a thread has been ready to run without a core, or 0 if the system does not say."""
    try:
        return int(Path(f"/proc/self/task/{thread_id}/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0


def idle_seconds() -> float:
    """The idle time of all the cores that this thread may run on, or 0 likewise."""
    try:
        rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    except OSError:
        return 0.0
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    idle_and_iowait = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in ours)
    return idle_and_iowait / os.sysconf("SC_CLK_TCK")
