"""Decides which tokens each step computes. It touches no tensor.

The first `max_batch` sequences in the `Line` have seats, and may start. One that has started goes
on even if it loses its seat. A step has a budget of cost, so that it stays short at any model size
and context: decoding is served first, and prompts get the rest.

When pages run out, whoever is last in the line gives up its own and waits. The oldest that has a
seat or has started counts as first. It fits the pool alone, so it finishes however the line turns.
"""

from array import array
from bisect import insort
from collections.abc import Hashable
from itertools import count
from operator import attrgetter

from msgspec import Struct

from inkstream.backends.interface import (
    MOST_DRAFTS,
    PAGE_SIZE,
    Capacity,
    PageCopy,
    Span,
    pending_token,
)
from inkstream.engine.line import Line, round_robin
from inkstream.engine.pages import PagePool
from inkstream.engine.paging import missing_pages, publish_prefix, share_prefix
from inkstream.engine.sequence import Sequence
from inkstream.engine.snapshots import Snapshots

PROMPTS_SHARE = 4
"""However much there is to decode, prompts get one part in this many of a step."""


class Target(Struct, frozen=True, gc=False):
    """The logits of `row` are the distribution of the sequence's token at `place`."""

    sequence: Sequence
    place: int
    row: int


class Plan:
    """The work of one step."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.targets: list[Target] = []
        self.copies: list[PageCopy] = []
        self.rows = 0


class Scheduler:
    def __init__(self, pool: PagePool, capacity: Capacity, context: int) -> None:
        self.pool = pool
        self.waiting: set[Sequence] = set()
        self.running: list[Sequence] = []  # in the order of the line
        self._capacity = capacity
        self._context = context
        self._snapshots = Snapshots(pool, capacity.state_pages)
        self._line = Line()
        self._seats: dict[Sequence, int] = {}
        self._line_changed = False
        self._turns = count()
        self._prefilled_at: dict[Hashable, int] = {}  # by client, on the same counter
        self._oldest_is_due = False

    def add(self, sequence: Sequence) -> None:
        sequence.rope_switch = self._capacity.rope_switch
        sequence.restart(self._context)
        sequence.arrival = sequence.turn = next(self._turns)
        self._line.join(sequence)
        self._line_changed = True
        if self.running and self._line.call_size(sequence) == 1:
            self._share_prefix(sequence)  # to learn how short its prompt really is
            sequence.expected_hit = sequence.computed
            self._release(sequence)
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence wherever it is, and free its pages."""
        if served := bool(sequence.pages):
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            return
        self._line.leave(sequence, served)
        self._seats.pop(sequence, None)
        self._line_changed = True

    @property
    def has_slack(self) -> bool:
        """Whether the next step only decodes, and has a span and a new page for each sequence."""
        if self.waiting or len(self.running) > min(self._capacity.max_batch, self.pool.available):
            return False
        return not any(sequence.prefilling for sequence in self.running)

    def reserve(self, sequence: Sequence, drafts: int) -> int:
        """In a step with slack, make room for up to so many drafts, and say for how many."""
        known = len(sequence.tokens)
        if not sequence.use_cache or sequence.target != known:
            return 0
        # A token is drawn after the drafts too. It must not end the sequence or restart it.
        reach = sequence.rope_switch if known <= sequence.rope_switch else self._context
        drafts = min(drafts, min(sequence.limit - 2, reach - 1, self._context - 1) - known)
        if sequence.state and self._snapshots.due_at_page_end(sequence):
            drafts = min(drafts, -known % PAGE_SIZE)
        if drafts > 0 and known + drafts > len(sequence.pages) * PAGE_SIZE:
            sequence.pages.append(self.pool.allocate())
        return max(0, drafts)

    def schedule(self) -> Plan:
        """Plan a step and count it as done: a sampled token joins its sequence as pending."""
        self._assign_seats()
        self._make_room()
        prompts = [sequence for sequence in self._seats if sequence in self.waiting]
        decoding: list[Sequence] = []
        for sequence in self.running:
            (prompts if sequence.prefilling else decoding).append(sequence)

        plan = Plan()
        if prompts or not self._surely_fit(decoding):
            decoding = self._share_step(prompts, decoding, plan)
        self._decode(decoding, plan)
        for sequence in [sequence for sequence in self.running if sequence.finished]:
            self.remove(sequence)
        if self._capacity.rope_switch:
            for sequence in [sequence for sequence in self.running if sequence.outgrew_rope]:
                self._preempt(sequence)
        return plan

    def _surely_fit(self, decoding: list[Sequence]) -> bool:
        """Whether a step could pay for these even if each were the dearest that any can be."""
        cost, rows = self._capacity.cost, 1 + MOST_DRAFTS
        furthest = max([sequence.computed for sequence in decoding], default=0)
        most = len(decoding) * cost.of_span(furthest, rows, rows)
        return len(decoding) <= self._capacity.max_batch and most <= cost.budget

    def _share_step(
        self, prompts: list[Sequence], decoding: list[Sequence], plan: Plan
    ) -> list[Sequence]:
        """Plan the prompts' part of the step, and say which sequences may decode in the rest."""
        spans, budget = self._capacity.max_batch, self._capacity.cost.budget
        if len(prompts) == 1 and not decoding:
            budget *= 2  # nobody else is kept waiting
        kept_spans = min(len(prompts), -(-spans // PROMPTS_SHARE))
        kept_budget = budget // PROMPTS_SHARE if prompts else 0
        costs = self._choose_decoders(decoding, spans - kept_spans, budget - kept_budget)
        if prompts:
            rows = self._capacity.max_rows - sum(1 + len(sequence.drafts) for sequence in costs)
            budget = max(kept_budget, budget - sum(costs.values()))
            self._prefill(self._in_turn(prompts), spans - len(costs), rows, budget, plan)
        return [each for each in costs if each.pages]  # a prompt may have preempted some

    def _decode(self, decoding: list[Sequence], plan: Plan) -> None:
        """`_advance` each. The usual case is written out, since it runs for every token."""
        spans, targets = plan.spans, plan.targets
        for sequence in decoding:
            start = sequence.computed
            stop = start + 1
            usual = sequence.use_cache and not (sequence.drafts or sequence.state)
            if not (usual and sequence.target == stop < self._context):
                self._advance(sequence, sequence.length - start, plan)
                continue
            publish_prefix(self.pool, sequence, stop)
            newest = (sequence.pending or sequence.tokens)[-1]
            spans.append(Span([newest], start, sequence.pages, (), sequence.rope_offset))
            sequence.pending.append(pending_token(len(targets)))
            targets.append(Target(sequence, stop, plan.rows))
            sequence.computed, sequence.target, sequence.turn = stop, stop + 1, next(self._turns)
            plan.rows += 1

    def _assign_seats(self) -> None:
        if self._line_changed:
            front = self._line.front(self._capacity.max_batch)
            self._seats = {sequence: rank for rank, sequence in enumerate(front)}
            if front:
                self._seats[min(front + self.running, key=attrgetter("arrival"))] = -1
            self.running.sort(key=self._rank)
            self._line_changed = False

    def _rank(self, sequence: Sequence) -> int:
        return self._seats.get(sequence, self._capacity.max_batch)

    def _make_room(self) -> None:
        """Give each running sequence the pages that its window needs, in the order of the line."""
        for sequence in self.running:  # preemption shortens the list from its end
            while 0 < PAGE_SIZE * len(sequence.pages) < sequence.length - sequence.window_start:
                if self.pool.available:
                    sequence.pages.append(self.pool.allocate())
                else:
                    self._preempt(self.running[-1])

    def _choose_decoders(
        self, decoding: list[Sequence], spans: int, budget: int
    ) -> dict[Sequence, int]:
        """The sequences that decode in this step, with their costs.

        If not all can, half are from the front of the line, and half have waited longest.
        """
        of_span = self._capacity.cost.of_span
        costs = {
            each: of_span(each.position, rows := 1 + len(each.drafts), rows) for each in decoding
        }
        if len(costs) <= spans and sum(costs.values()) <= budget:
            return costs
        chosen: dict[Sequence, int] = {}
        longest_waiting = sorted(decoding, key=attrgetter("turn"))
        for sequence in dict.fromkeys(round_robin([decoding, longest_waiting])):
            budget -= costs[sequence]
            if len(chosen) == spans or (budget < 0 and len(chosen) > 1):
                break
            chosen[sequence] = costs[sequence]
        return chosen

    def _in_turn(self, prompts: list[Sequence]) -> list[Sequence]:
        """The smallest request goes first, but the oldest is never passed over twice running."""

        def size(sequence: Sequence) -> tuple[int, int]:
            remaining = sequence.length - max(sequence.computed, sequence.expected_hit)
            return remaining * self._line.call_size(sequence), sequence.turn

        def age(sequence: Sequence) -> tuple[int, int]:
            # Once preempted, the oldest must not wait behind a prompt that finds no pages.
            owed = self._rank(sequence) < 0 and not sequence.pages
            return self._prefilled_at.get(sequence.client, -1), -1 if owed else sequence.turn

        prompts.sort(key=age if self._oldest_is_due else size)
        self._oldest_is_due = prompts[0] is not min(prompts, key=age)
        if not self._oldest_is_due:
            self._prefilled_at[prompts[0].client] = next(self._turns)
        return prompts

    def _prefill(
        self, prompts: list[Sequence], spans: int, rows: int, budget: int, plan: Plan
    ) -> None:
        cost, rows = self._capacity.cost, min(rows, self._capacity.chunk_tokens)
        planned: set[Sequence] = set()
        admitting, whole = True, self._capacity.whole_spans
        for sequence in prompts:
            if len(planned) == spans or plan.rows == rows or (planned and budget < cost.row):
                return
            if whole and planned and not self._fits(sequence, rows - plan.rows, budget):
                continue
            if sequence.pages:
                self._share_prefix(sequence)  # another may have got further with it
            elif not (admitting := admitting and self._admit(sequence, planned)):
                continue
            position, scored = sequence.position, sequence.target < sequence.length
            affordable = rows if whole else max(1, cost.rows_within(budget, position, scored))
            if scored and (most := self._capacity.scored_tokens):
                affordable = min(affordable, max(1, most - len(plan.targets)))
            length = min(affordable, rows - plan.rows, sequence.next_stop() - sequence.computed)
            budget -= cost.of_span(position, length, length if scored else 1)
            planned.add(sequence)
            self._advance(sequence, length, plan)

    def _fits(self, sequence: Sequence, rows: int, budget: int) -> bool:
        return sequence.length <= min(rows, self._capacity.cost.rows_within(budget, 0, False))

    def _share_prefix(self, sequence: Sequence) -> None:
        # The token before the first target is always computed, since its logits are needed.
        if self._capacity.state_pages:
            self._snapshots.share_prefix(sequence, sequence.target - 1)
        else:
            share_prefix(self.pool, sequence, sequence.target - 1)

    def _admit(self, sequence: Sequence, planned: set[Sequence]) -> bool:
        """Give a waiting sequence pages for its whole window, from those behind it if need be."""
        self._share_prefix(sequence)
        state_pages, rank = self._capacity.state_pages, self._rank(sequence)
        missing = missing_pages(sequence) + state_pages
        if missing > self.pool.available:
            behind = [each for each in self.running if self._rank(each) > rank]
            behind = [each for each in behind if each not in planned]
            if sequence.cached_tokens is not None:
                # It has started before. Two could otherwise evict each other as the line turns.
                behind = [each for each in behind if each.arrival > sequence.arrival]
            freed = self.pool.freed_by([*each.pages, *each.state] for each in behind)
            if missing > self.pool.available + freed:
                self._release(sequence)
                return False
            while missing > self.pool.available:
                self._preempt(behind.pop())
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.position
        sequence.expected_hit = 0
        sequence.state = [self.pool.allocate() for _ in range(state_pages)]
        sequence.pages.extend(self.pool.allocate() for _ in range(missing - state_pages))
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=self._rank)
        return True

    def _advance(self, sequence: Sequence, length: int, plan: Plan) -> None:
        start, stop = sequence.computed, sequence.computed + length
        if sequence.state:
            self._snapshots.prepare(sequence, plan.copies)
        publish_prefix(self.pool, sequence, stop)
        plan.spans.append(sequence.span(start, stop))
        while sequence.target <= stop and not sequence.finished:
            row = plan.rows + sequence.target - 1 - start
            plan.targets.append(Target(sequence, sequence.target, row))
            sequence.target += 1
        plan.rows += length
        sequence.computed = stop
        if sequence.target > sequence.length:
            sequence.expect(pending_token(len(plan.targets) - 1), self._context)
            sequence.turn = next(self._turns)

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._release(sequence)
        self.waiting.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        if sequence.state:
            # Past its snapshot it computed pages that others had published. If theirs have aged
            # or gone since, its own later pages could not be reached.
            for page, digest in zip(sequence.pages, sequence.digests, strict=False):
                self.pool.publish(page, digest)
        self.pool.release([*sequence.pages, *sequence.state])
        sequence.pages, sequence.state = array("i"), []
        sequence.restart(self._context)
