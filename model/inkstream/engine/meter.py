"""What the engine has done so far, as plain numbers that are cheap enough to count per token."""

from bisect import bisect_left
from concurrent.futures import Future
from typing import Any, get_args

from inkstream.results import Completion, FinishReason

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Histogram:
    """`counts` has one place for the values up to each bound, and a last one for the rest."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Meter:
    """Any thread may read it."""

    def __init__(self) -> None:
        self.first_token = Histogram(SECONDS)
        self.between_tokens = Histogram(SECONDS)
        self.batch = Histogram(SEQUENCES)
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.drafted_tokens = 0
        self.accepted_drafts = 0
        self.endings = dict.fromkeys([*get_args(FinishReason), "cancelled", "error"], 0)

    @property
    def generated_tokens(self) -> int:
        return sum(self.first_token.counts) + sum(self.between_tokens.counts)

    def count_ending(self, ending: str, prompt_tokens: int, cached_tokens: int | None) -> None:
        """`cached_tokens` is None for a sequence that never started."""
        self.endings[ending] += 1
        if cached_tokens is not None:
            self.prompt_tokens += prompt_tokens
            self.cached_tokens += cached_tokens


class Stopwatch:
    """Times one sequence's tokens."""

    def __init__(self, meter: Meter, prompt_tokens: int, submitted_at: float) -> None:
        self._meter = meter
        self._first_place = prompt_tokens
        self._since = submitted_at

    def lap(self, place: int, now: float) -> None:
        if place > self._first_place:
            self._meter.between_tokens.add(now - self._since)
        elif place == self._first_place:
            self._meter.first_token.add(now - self._since)
        else:
            return  # a prompt token has been scored
        self._since = now


def ending_of(future: Future[Any]) -> str:
    """How a sequence has ended: its finish reason, "cancelled" or "error". Embedding is "stop"."""
    if future.cancelled():
        return "cancelled"
    if future.exception():
        return "error"
    return result.finish_reason if isinstance(result := future.result(), Completion) else "stop"
