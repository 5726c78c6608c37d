"""Closes the reasoning once it has used its budget of tokens, so that an answer follows."""

from collections.abc import Callable
from dataclasses import dataclass

from inkstream.chat.constraint import Mask
from inkstream.chat.outline import Layout, Outline, Section
from inkstream.sampling.constraint import Constraint, Matcher


@dataclass(frozen=True)
class ReasoningBudget:
    """`closing` writes the closing marker, and `inner` is the turn's own constraint."""

    tokens: int
    layout: Layout
    spell: Callable[[int], str]
    closing: Constraint
    inner: Constraint | None

    def start(self) -> Matcher:
        return _BudgetMatcher(self)


class _BudgetMatcher:
    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        self._left = budget.tokens
        self._outline = Outline(budget.layout)
        self._inner = budget.inner.start() if budget.inner else None
        self._closing: Matcher | None = None
        self._close_if_spent()

    @property
    def complete(self) -> bool:
        return self._inner is not None and self._inner.complete

    def mask(self) -> Mask | None:
        inner = self._inner.mask() if self._inner else None
        closing = self._closing.mask() if self._closing else None
        if inner is None or closing is None:
            return closing if inner is None else inner
        return inner & closing

    def accept(self, token: int) -> None:
        for matcher in filter(None, (self._inner, self._closing)):
            matcher.accept(token)
        if self._outline.section in (Section.OPENING, Section.REASONING):
            self._left -= 1
            self._outline.feed(self._budget.spell(token))
            self._close_if_spent()

    def fork(self) -> Matcher | None:
        matcher = self._closing or self._inner
        return matcher.fork() if matcher else None

    def _close_if_spent(self) -> None:
        """A marker that the model may have begun itself is left to run its course."""
        if self._outline.section is not Section.REASONING:
            self._closing = None
        elif not (self._left > 0 or self._closing or self._outline.cursor.pending.strip("\n")):
            self._closing = self._budget.closing.start()
