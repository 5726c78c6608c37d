"""Which failures deserve another try, and after how long."""

import random

from inkstream_client.errors import (
    InkstreamError,
    NetworkError,
    QueueFullError,
    TimedOutError,
    UnavailableError,
)

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 8.0
LONGEST_RETRY_AFTER_SECONDS = 60

_jitter = random.SystemRandom()  # leaves the caller's seeded sequence alone


class Retries:
    """The back-off of one call."""

    def __init__(self, allowed: int) -> None:
        self._left = allowed
        self._pause = FIRST_PAUSE_SECONDS

    def pause_or_raise(self, error: InkstreamError) -> float:
        """The seconds to wait before the next try. Raises `error` if there is to be none."""
        asked = error.retry_after or 0
        if self._left <= 0 or not _may_pass(error) or asked > LONGEST_RETRY_AFTER_SECONDS:
            raise error
        # Clients that were refused together should not come back together.
        pause = asked + self._pause * _jitter.uniform(0.5, 1)
        self._left -= 1
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        return pause


def _may_pass(error: InkstreamError) -> bool:
    """A request that ran out of time would only do so again."""
    passing = isinstance(error, QueueFullError | UnavailableError | NetworkError)
    return passing and not isinstance(error, TimedOutError)
