"""Parsing text that arrives in pieces.

A parser is a generator that yields whenever it needs more text. It reads as if the text were all
there, so its result cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], object]


def discard(text: str) -> None:
    """An `Emit` for text that is not wanted."""


class Cursor:
    def __init__(self) -> None:
        self.pending = ""
        """What has arrived and has not been consumed."""
        self.position = 0
        """How many characters have been consumed."""
        self.closed = False
        """Whether all the text has arrived."""

    def consume(self, length: int) -> str:
        text, self.pending = self.pending[:length], self.pending[length:]
        self.position += len(text)
        return text

    def peek(self) -> Parsing[str]:
        """The next character. If the text ends first, this never returns."""
        while not self.pending:
            yield
        return self.pending[0]

    def sees(self, *options: str) -> Parsing[bool]:
        """Whether one of `options` comes next."""
        while not self.pending.startswith(options):
            if self.closed or not any(option.startswith(self.pending) for option in options):
                return False
            yield
        return True

    def take(self, text: str) -> Parsing[bool]:
        """Consume `text` if it comes next."""
        if found := (yield from self.sees(text)):
            self.consume(len(text))
        return found

    def skip(self, character: str) -> Parsing[None]:
        while (yield from self.take(character)):
            pass

    def span(self, pattern: re.Pattern[str], emit: Emit) -> Parsing[None]:
        """Consume the longest run of the characters that `pattern`, a class with `*`, allows."""
        while True:
            if (match := pattern.match(self.pending)) and match.end():
                emit(self.consume(match.end()))
            if self.pending:
                return
            yield

    def until(self, mark: str | None, emit: Emit, trim: str = "") -> Parsing[bool]:
        """Emit the text before `mark`, less any `trim` at its end. False if no mark comes."""
        while True:
            pending = self.pending
            start = pending.find(mark) if mark else -1
            if start < 0 and (self.closed or not mark):
                safe = len(pending)
            else:
                end = start if start >= 0 else _undecided_from(pending, mark or "")
                safe = len(pending[:end].rstrip(trim))
            if safe:
                emit(self.consume(safe))
            if start >= 0:
                self.consume(start - safe)
                return True
            if self.closed:
                return False
            yield


def _undecided_from(text: str, mark: str) -> int:
    """Where the longest ending of `text` that could begin `mark` starts."""
    start = text.find(mark[0], max(0, len(text) - len(mark)))
    while start >= 0 and not mark.startswith(text[start:]):
        start = text.find(mark[0], start + 1)
    return start if start >= 0 else len(text)
