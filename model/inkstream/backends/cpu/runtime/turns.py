"""Gives the cores to one model's step at a time, and to each busy model for an equal time.

Threads spin while they wait for each other, so two steps at once would both be slow. Each thread
that runs steps has an account of the seconds for which it has had the cores, and the lowest goes
next. Steps differ in length a hundredfold, so a turn is counted in time and not in steps.
"""

import threading
import time
from dataclasses import dataclass

from inkstream.backends import clock

LEAD_SECONDS = 0.01
"""How far ahead of a waiting model one may get. Changing over at every step would empty caches."""

GRACE_SECONDS = 0.003
"""A turn lasts through a pause this long, in which an engine delivers tokens and plans a step."""

CREDIT_SECONDS = 0.15
"""The most that an idle model saves up, which is about one long step."""


@dataclass(eq=False)
class _Account:
    seconds: float = 0.0


class _Caller(threading.local):
    def __init__(self) -> None:
        self.account = _Account()


class Turns:
    """A lock around each step. Nothing but a step runs under it, so no callback can hold it."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._caller = _Caller()
        self._waiting: list[_Account] = []
        self._owner = _Account()
        self._running = False
        self._since = 0.0  # when the owner's step began, or ended
        self._level = 0.0  # the highest account with which a step has begun

    def __enter__(self) -> None:
        account = self._caller.account
        with self._changed:
            account.seconds = max(account.seconds, self._level - CREDIT_SECONDS)
            self._waiting.append(account)
            try:
                while self._running or self._next() is not account:
                    with clock.stopped():
                        self._changed.wait(None if self._running else GRACE_SECONDS)
            finally:
                self._waiting.remove(account)
            self._owner.seconds += min(self._lap(), GRACE_SECONDS)
            self._owner, self._running = account, True
            self._level = max(self._level, account.seconds)

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._owner.seconds += self._lap()
            self._running = False
            self._changed.notify_all()

    def _next(self) -> _Account:
        owner, neediest = self._owner, min(self._waiting, key=lambda each: each.seconds)
        is_busy = owner in self._waiting or time.monotonic() < self._since + GRACE_SECONDS
        return owner if is_busy and owner.seconds < neediest.seconds + LEAD_SECONDS else neediest

    def _lap(self) -> float:
        before, self._since = self._since, time.monotonic()
        return self._since - before
