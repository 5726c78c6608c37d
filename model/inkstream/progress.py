"""Tells the log how far a slow part of a first start has come."""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import TypeVar

logger = logging.getLogger(__name__)

FIRST_SECONDS = 0.5
"""Work that is done sooner is not mentioned."""
LATER_SECONDS = 5.0

Value = TypeVar("Value")


class Progress:
    def __init__(self, what: str, total: int) -> None:
        self._what, self._total, self._done = what, total, 0
        self._due = time.monotonic() + FIRST_SECONDS

    def advance(self, count: int = 1) -> None:
        """Call this as each part of the `total` begins."""
        if time.monotonic() >= self._due:
            logger.info("%s: %d%%", self._what, 100 * min(1, self._done / self._total))
            self._due = time.monotonic() + LATER_SECONDS
        self._done += count


class Tracked(Mapping[str, Value]):
    """A mapping for work that reads each of its values once."""

    def __init__(self, what: str, values: Mapping[str, Value]) -> None:
        self._values, self._progress = values, Progress(what, len(values))

    def __getitem__(self, name: str) -> Value:
        self._progress.advance()
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
