"""Decides which tokens each step computes. It touches no tensor.

Every decoding sequence advances in every step. Prompts share a budget of `chunk_tokens`, so a long
one never stalls running streams. When pages run out, the newest sequence gives up its own and
waits at the head of the queue; the oldest fits the pool alone, so there is always progress.
"""

from collections import deque
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from inkstream.backends.interface import PAGE_SIZE, Capacity, Span, pages_for, pending_token
from inkstream.engine.guessing import guess_next
from inkstream.engine.pages import PagePool, chain_digest
from inkstream.engine.sequence import Sequence


class Target(NamedTuple):
    """The logits of `row` are the distribution of `sequence.tokens[place]`."""

    sequence: Sequence
    place: int
    row: int


class Plan:
    """The work of one step."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.targets: list[Target] = []
        self.rows = 0


class Scheduler:
    def __init__(self, pool: PagePool, capacity: Capacity, context: int) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._capacity = capacity
        self._context = context
        self._turns = count()

    def add(self, sequence: Sequence) -> None:
        sequence.restart(self._context)
        sequence.turn = next(self._turns)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence wherever it is, and free its pages."""
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> Plan:
        """Plan a step and count it as done: a sampled token joins its sequence as pending."""
        self._make_room()
        plan = Plan()
        prefilling = [sequence for sequence in self.running if sequence.remaining > 1]
        spare = 0 if prefilling or self.waiting else self._capacity.cheap_rows - len(self.running)
        for sequence in [sequence for sequence in self.running if sequence.remaining == 1]:
            guesses = self._guess(sequence, -(-spare // len(self.running))) if spare > 0 else []
            spare -= len(guesses)
            self._advance(sequence, 1, plan, guesses)

        budget = self._capacity.chunk_tokens
        prefilling.sort(key=attrgetter("turn"), reverse=True)
        while budget and (chosen := self._next_to_prefill(prefilling)):
            length = min(budget, chosen.remaining)
            self._advance(chosen, length, plan, guesses=[])
            budget -= length

        for sequence in [sequence for sequence in self.running if sequence.finished]:
            self.remove(sequence)
        return plan

    def _next_to_prefill(self, prefilling: list[Sequence]) -> Sequence | None:
        """Take turns, or a sequence that recomputes its window for every token would hog them."""
        if self.waiting and (not prefilling or self.waiting[0].turn < prefilling[-1].turn):
            has_seat = len(self.running) < self._capacity.max_batch
            if has_seat and self._admit(self.waiting[0]):
                self.running.append(self.waiting.popleft())
                return self.running[-1]
        return prefilling.pop() if prefilling else None

    def _make_room(self) -> None:
        """Give each running sequence the pages that its window needs, oldest first."""
        for sequence in self.running:  # preemption shortens the list from its end
            while self._missing_pages(sequence) > 0:
                if self.pool.available:
                    sequence.pages.append(self.pool.allocate())
                    continue
                newest = self.running.pop()
                self._release(newest)
                self.waiting.appendleft(newest)
                if newest is sequence:
                    return

    def _admit(self, sequence: Sequence) -> bool:
        """Give a waiting sequence pages for its whole window, if the pool has them."""
        self._share_prefix(sequence)
        missing = self._missing_pages(sequence)
        if missing > self.pool.available:
            self._release(sequence)
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed - sequence.window_start
        sequence.pages += [self.pool.allocate() for _ in range(missing)]
        return True

    def _guess(self, sequence: Sequence, most: int) -> list[int]:
        """So few that it can neither end nor slide among them, and needs no other's pages."""
        known = len(sequence.tokens)
        room = (len(sequence.pages) + self.pool.available) * PAGE_SIZE
        # One more token is drawn after the guesses, and even that must not be the last.
        end = min(known + most, room, sequence.limit - 2, self._context - 1)
        if not sequence.guessable or sequence.target < known or end <= known:
            return []
        guesses = guess_next(sequence.tokens, sequence.hints, end - known)
        while len(sequence.pages) * PAGE_SIZE < known + len(guesses):
            sequence.pages.append(self.pool.allocate())
        return guesses

    def _advance(self, sequence: Sequence, length: int, plan: Plan, guesses: list[int]) -> None:
        start = sequence.computed
        self._publish_prefix(sequence, start + length)
        sequence.tokens += guesses
        stop = start + length + len(guesses)
        position = start - sequence.window_start
        plan.spans.append(Span(sequence.tokens[start:stop], position, sequence.pages))
        while sequence.target <= stop and not sequence.finished:
            row = plan.rows + sequence.target - 1 - start
            plan.targets.append(Target(sequence, sequence.target, row))
            sequence.target += 1
        plan.rows += stop - start
        sequence.computed = stop
        if sequence.target > len(sequence.tokens):
            sequence.append(pending_token(len(plan.targets) - 1), self._context)
            sequence.turn = next(self._turns)

    def _share_prefix(self, sequence: Sequence) -> None:
        # The token before the first target is always computed, since its logits are needed.
        while digest := self._next_digest(sequence, sequence.target - 1):
            if (page := self.pool.share(digest)) is None:
                return
            sequence.pages.append(page)
            sequence.digests.append(digest)
            sequence.computed += PAGE_SIZE

    def _publish_prefix(self, sequence: Sequence, stop: int) -> None:
        while digest := self._next_digest(sequence, stop):
            self.pool.publish(sequence.pages[len(sequence.digests)], digest)
            sequence.digests.append(digest)

    def _next_digest(self, sequence: Sequence, within: int) -> bytes | None:
        """The digest of the first page without one, if it is known and ends by token `within`."""
        stop = (len(sequence.digests) + 1) * PAGE_SIZE
        if sequence.cache_scope is None or stop > within or sequence.tokens[stop - 1] < 0:
            return None
        previous = sequence.digests[-1] if sequence.digests else sequence.cache_scope
        return chain_digest(previous, sequence.tokens[stop - PAGE_SIZE : stop])

    def _missing_pages(self, sequence: Sequence) -> int:
        return pages_for(len(sequence.tokens) - sequence.window_start) - len(sequence.pages)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.restart(self._context)
