"""The scheduler and its pages, with a stand-in for the model that checks all that it is given."""

from itertools import product
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import astuple

from inkstream.backends.cost import StepCost
from inkstream.backends.interface import PAGE_SIZE, Capacity
from inkstream.engine.pages import PagePool
from inkstream.engine.scheduler import Scheduler
from inkstream.engine.sequence import Sequence

CONTEXT = 5 * PAGE_SIZE
FREE = StepCost()


def next_token(window):
    return sum(window) % 3


class Bench:
    """Runs plans as a back end would. A slot, or a page of state, holds the tokens that made it."""

    def __init__(self, pages=100, max_batch=8, chunk_tokens=1000, drafts=0, **capacity):
        self.capacity = Capacity(max_batch, chunk_tokens, **capacity)
        self.scheduler = Scheduler(PagePool(pages), self.capacity, CONTEXT)
        self.drafts = drafts
        self.slots = {}
        self.prompt_lengths = {}
        self.drawn = {}
        """For each unfinished sequence, the next place that must be drawn."""

    def submit(self, prompt, new_tokens=1, scope=None, use_cache=True, scored=False, **owner):
        limit, target = len(prompt) + new_tokens, 1 if scored else len(prompt)
        scope = scope if use_cache and limit <= CONTEXT else None
        sequence = Sequence(list(prompt), limit, target, use_cache, scope, **owner)
        self.drawn[sequence], self.prompt_lengths[sequence] = target, len(prompt)
        self.scheduler.add(sequence)
        return sequence

    def cancel(self, sequence):
        del self.drawn[sequence]
        self.scheduler.remove(sequence)

    def step(self):
        """Run one step, and return the length of each span."""
        running = self.scheduler.running
        if self.scheduler.has_slack and len(running) * (1 + self.drafts) <= self.capacity.max_rows:
            for sequence in running:
                sequence.drafts = [0] * self.scheduler.reserve(sequence, self.drafts)
        plan = self.scheduler.schedule()
        lengths = [len(span.tokens) for span in plan.spans]
        assert bool(lengths) == bool(self.drawn)
        assert len(lengths) <= self.capacity.max_batch
        assert sum(lengths) <= self.capacity.max_rows
        for source, target in plan.copies:
            copied = [self.slots[page, 0] for page in source]
            self.slots.update(zip([(page, 0) for page in target], copied, strict=True))
        windows = [window for span in plan.spans for window in self._compute(span)]
        rows = [target.row for target in plan.targets]
        assert rows == sorted(set(rows))
        assert len(rows) <= self.capacity.max_draws or self.drafts
        for sequence, place, row in map(astuple, plan.targets):
            if place >= sequence.length:
                continue  # it followed a wrong draft
            assert place == self.drawn[sequence]
            assert windows[row] == sequence.tokens[:place][-CONTEXT:]
            if place >= self.prompt_lengths[sequence]:
                sequence.settle(next_token(windows[row]))
            self.drawn[sequence] += 1
            if place + 1 == sequence.limit:
                del self.drawn[sequence]
        return lengths

    def _compute(self, span):
        """Store a span, and yield the tokens that each of its rows sees."""
        slots = [(page, offset) for page in span.pages for offset in range(PAGE_SIZE)]
        state = [(page, 0) for page in span.state]
        window = self.slots[slots[span.start - 1]] if span.start else []
        assert all(self.slots[slots[p]] == window[: p + 1] for p in range(span.start))
        assert len(span.state) == self.capacity.state_pages
        for index, slot in enumerate(state if span.start else []):
            part, past = self.slots[slot]
            assert (part, past[: span.start]) == (index, window)
            assert len(past) - span.start <= self.drafts  # wrong drafts
        for position, token in enumerate(span.tokens, span.start):
            assert token >= 0
            window = self.slots[slots[position]] = [*window, token]
            yield window
        self.slots.update((slot, (index, window)) for index, slot in enumerate(state))

    def finish(self):
        steps = []
        while self.drawn:
            steps.append(self.step())
            assert len(steps) < 20_000
        return steps

    def cached(self, prompt, scope=b"a"):
        """Run a prompt to its end, and say how much of it the prefix cache had."""
        sequence = self.submit(prompt, scope=scope)
        self.finish()
        return sequence.cached_tokens


class Traffic(RuleBasedStateMachine):
    """Small pools force preemption and eviction; few distinct tokens force sharing."""

    @initialize(
        pages=st.integers(5, 8),
        states=st.just((0, 0)) | st.tuples(st.integers(1, 3), st.sampled_from([4, 2, 1])),
        max_batch=st.sampled_from([6, 3, 1]),
        chunk_tokens=st.sampled_from([7, 16, 50, 200]),
        drafts=st.sampled_from([3, 0]),
        cost=st.sampled_from([FREE, StepCost(600, 10, 5, 1, 3)]),
    )
    def start(self, pages, states, **sizes):
        state_pages, count = states
        self.bench = Bench(pages + count * state_pages, state_pages=state_pages, **sizes)

    @rule(
        first_pages=st.lists(st.integers(0, 1), max_size=3) | st.just([0] * 5),
        tail=st.sampled_from([1, 2, 13, 15, 16]),
        new_tokens=st.sampled_from([20, 1, 2, 6, 36]),
        scope=st.sampled_from([b"a", b"a", b"b", None]),
        use_cache=st.sampled_from([True, True, True, False]),
        scored=st.sampled_from([False, False, True]),
        copies=st.integers(1, 7),
        client=st.integers(0, 1),
    )
    def submit(self, first_pages, tail, copies, scored, **options):
        prompt = [token for token in first_pages for _ in range(PAGE_SIZE)] + [2] * tail
        options["call"] = object()
        for _ in range(copies):
            self.bench.submit(prompt, scored=scored and len(prompt) <= CONTEXT, **options)

    @rule(count=st.sampled_from([1, 2, 8]))
    def step(self, count):
        for _ in range(count):
            self.bench.step()
            self.pages_are_accounted_for()

    @precondition(lambda self: self.bench.drawn)
    @rule(data=st.data())
    def cancel(self, data):
        unfinished = list(self.bench.drawn)
        self.bench.cancel(unfinished[data.draw(st.integers(0, len(unfinished) - 1))])

    @invariant()
    def pages_are_accounted_for(self):
        scheduler, owners = self.bench.scheduler, {}
        assert not any(sequence.pages or sequence.state for sequence in scheduler.waiting)
        for sequence in scheduler.running:
            for index, page in enumerate(sequence.pages):
                owners.setdefault(page, []).append((sequence, index))
        states = [page for sequence in scheduler.running for page in sequence.state]
        assert len({*owners, *states}) == len(owners) + len(states)
        assert len(owners) + len(states) + scheduler.pool.available == scheduler.pool.size
        for sharers in (sharers for sharers in owners.values() if len(sharers) > 1):
            (scope,) = {sequence.cache_scope for sequence, _ in sharers}
            assert scope is not None
            # All have computed past its end, so none will write to it.
            assert all(each.computed >= (index + 1) * PAGE_SIZE for each, index in sharers)

    @invariant()
    def each_unfinished_sequence_is_in_one_place(self):
        held = [*self.bench.scheduler.running, *self.bench.scheduler.waiting]
        assert sorted(map(id, held)) == sorted(map(id, self.bench.drawn))

    def teardown(self):
        if hasattr(self, "bench"):
            self.bench.finish()
            assert self.bench.scheduler.pool.available == self.bench.scheduler.pool.size


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=130, stateful_step_count=20)


def test_a_long_prompt_is_cut_into_chunks_and_never_stalls_a_stream():
    bench = Bench(chunk_tokens=30)
    bench.submit([1, 2], new_tokens=6)
    assert bench.step() == [2]
    bench.submit([0] * 70, new_tokens=2)
    assert bench.finish() == [[30, 1], [30, 1], [10, 1], [1, 1], [1]]


def test_drafts_may_open_a_page_and_stop_short_of_the_last_token():
    bench = Bench(drafts=1)
    for _ in range(2):
        bench.submit([0] * (PAGE_SIZE - 1), new_tokens=6)
    assert bench.finish() == [[15, 15], [2, 2], [2, 2], [1, 1]]


def test_a_waiting_sequence_takes_the_first_free_seat_in_order():
    bench = Bench(max_batch=2)
    for length, new_tokens in [(2, 1), (3, 4), (4, 2), (5, 1)]:
        bench.submit([0] * length, new_tokens)
    assert bench.finish() == [[2, 3], [4, 1], [1, 1], [5, 1]]


def test_a_sequence_that_recomputes_its_window_takes_turns_with_others():
    bench = Bench(chunk_tokens=40)
    hog = bench.submit([0] * 40, new_tokens=30, use_cache=False)
    bench.step()
    newcomer = bench.submit([1] * 10)
    bench.step(), bench.step()
    assert newcomer.finished
    assert not hog.finished


def test_the_newest_sequence_gives_way_and_comes_back_before_later_ones():
    bench = Bench(pages=2)
    oldest, newest = bench.submit([0] * 16, new_tokens=3), bench.submit([1] * 10, new_tokens=2)
    assert bench.step() == [10, 16]
    latecomer = bench.submit([2] * 12)
    assert bench.step() == [1]
    assert (bench.scheduler.running, bench.scheduler.waiting) == ([oldest], {newest, latecomer})
    assert bench.finish() == [[1], [11, 12]]


def steps_until(bench, sequence):
    steps = 0
    while sequence in bench.drawn:
        bench.step()
        steps += 1
    return steps


@pytest.mark.parametrize("long_prompts", [1, 2, 7])
@pytest.mark.parametrize("head_start", range(1, 9))
def test_a_short_prompt_overtakes_long_ones(long_prompts, head_start):
    bench = Bench(chunk_tokens=4)
    for _ in range(long_prompts):
        bench.submit([0] * 79)
    for _ in range(head_start):
        bench.step()
    assert steps_until(bench, bench.submit([1] * 3)) == 1


def test_a_long_prompt_that_is_cached_counts_as_short():
    bench = Bench(chunk_tokens=4)
    bench.cached([1] * 66)
    bench.submit([0] * 60)
    bench.step()
    assert steps_until(bench, bench.submit([1] * 66, scope=b"a")) == 1


def test_a_flood_of_short_prompts_leaves_a_long_one_every_other_step():
    bench = Bench(chunk_tokens=4)
    long = bench.submit([0] * 40)
    for _ in range(20):
        bench.submit([1] * 4)
        bench.step()
    assert long.finished


@pytest.mark.parametrize("pages", [8, 100], ids=["short of pages", "short of seats"])
@pytest.mark.parametrize("owner", [{"call": "bulk"}, {"client": "busy"}], ids=["request", "key"])
def test_bulk_work_has_the_whole_batch_until_a_newcomer_needs_a_place(owner, pages):
    bench = Bench(pages)
    for _ in range(20):
        bench.submit([0], new_tokens=15, **owner)
    assert bench.step() == [1] * 8
    assert steps_until(bench, bench.submit([1] * 3, new_tokens=5)) == 5


def test_a_client_with_many_prompts_cannot_keep_anothers_longer_one_waiting():
    bench = Bench(chunk_tokens=4)
    for _ in range(30):
        bench.submit([0] * 12, client="busy")
    assert steps_until(bench, bench.submit([1] * 16, client="other")) <= 16


def test_a_long_prompt_takes_the_pages_of_short_ones_that_slipped_past_it():
    bench = Bench(pages=5)
    bench.submit([0], new_tokens=4)
    bench.step()
    long = bench.submit([1] * 79)
    for _ in range(6):
        bench.submit([2], new_tokens=15)
        bench.step()
    assert long.finished


@pytest.mark.parametrize("seed", range(40))
def test_long_prompts_that_do_not_fit_together_finish_under_endless_other_traffic(seed):
    random = Random(seed)
    scheduler = Scheduler(PagePool(64), Capacity(random.choice([2, 8, 64]), 32), 1024)

    def submit(length, client, copies):
        limit, owner = length + random.randint(1, 40), {"client": client, "call": object()}
        call = [Sequence([0] * length, limit, length, **owner) for _ in range(copies)]
        for sequence in call:
            scheduler.add(sequence)
        return call

    long = [each for client in "xyz" for each in submit(random.randint(300, 950), client, 2)]
    kinds = list(product([10, 100, 700], "xyz", [1, 6]))
    others = {kind: [] for kind in random.sample(kinds, 6)}
    for _ in range(10_000):
        for kind, call in others.items():
            if all(sequence.finished for sequence in call):
                others[kind] = submit(*kind)
        for target in scheduler.schedule().targets:
            target.sequence.settle(1)
        if all(sequence.finished for sequence in long):
            return
    pytest.fail("a long prompt has starved")


def test_chunks_shrink_as_attention_grows_dearer_and_a_lone_prompt_gets_more():
    cost = StepCost(budget=410, row=10, attend=1)
    beside_a_stream, alone = Bench(cost=cost), Bench(cost=cost)
    beside_a_stream.submit([1], new_tokens=9)
    beside_a_stream.step()
    for bench in (beside_a_stream, alone):
        bench.submit([0] * 79)
    assert [beside_a_stream.step()[0] for _ in range(4)] == [39, 8, 6, 6]
    assert alone.step() == [79]


def test_when_not_all_can_decode_a_lone_stream_always_does_and_the_rest_rotate():
    bench = Bench(cost=StepCost(budget=4))
    bulk = [bench.submit([0], new_tokens=40, call="bulk") for _ in range(7)]
    stream = bench.submit([1], new_tokens=20)
    assert steps_until(bench, stream) == 20
    assert min(len(sequence.tokens) for sequence in bulk) >= 6


def test_prompts_that_take_turns_still_compute_their_prefix_once():
    bench = Bench(chunk_tokens=16)
    for tail in (15, 1):
        bench.submit([0] * 64 + [tail] * tail, scope=b"a")
    assert sum(map(sum, bench.finish())) == 64 + 15 + 1


def test_only_whole_pages_with_the_same_past_and_scope_are_shared():
    bench, a, b = Bench(), [0] * PAGE_SIZE, [1] * PAGE_SIZE
    assert bench.cached([*a, *b, 2, 2]) == 0
    assert bench.cached([*a, *b, 2, 2]) == 32
    assert bench.cached([*a, *b]) == 16  # the last token's logits are needed
    assert bench.cached([*a, *a, 2]) == 16
    assert bench.cached([*b, *b, 2]) == 0
    assert bench.cached([*a, *b, 2], scope=b"other") == 0
    assert [bench.cached([*a, *b, 2], scope=None) for _ in range(2)] == [0, 0]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    bench = Bench(pages=5)
    used, stale = [0] * 33, [1] * 33
    assert [bench.cached(prompt) for prompt in (used, stale, used)] == [0, 0, 32]
    bench.cached([2] * 17)  # takes the one blank page, and one more
    assert [bench.cached(used), bench.cached(stale)] == [32, 16]


def test_sequences_that_arrive_together_compute_their_prefix_once():
    bench = Bench()
    for tail in range(3):
        bench.submit([0] * 48 + [tail] * 5, scope=b"a")
    assert bench.finish() == [[53, 5, 5]]


def test_a_prompt_cancelled_midway_offers_only_what_it_computed():
    bench, prompt = Bench(chunk_tokens=20), [0] * 70
    sequence = bench.submit(prompt, scope=b"a")
    bench.step()
    bench.cancel(sequence)
    assert bench.cached(prompt) == 16


def test_a_step_scores_no_more_prompt_tokens_than_the_back_end_has_room_for():
    bench = Bench(max_batch=3, scored_tokens=5)
    for length in (12, 13):
        bench.submit([1] * length, scored=True)
    bench.submit([2] * 40)
    assert bench.step() == [5, 1, 40]
    bench.finish()


def test_a_page_that_ends_on_a_pending_token_is_offered_once_that_is_known():
    bench = Bench()
    first = bench.submit([0] * 15, new_tokens=3, scope=b"a")
    for _ in range(2):  # as on an asynchronous back end, which plans ahead of its results
        bench.scheduler.schedule()
    first.settle(1), first.settle(2)
    bench.scheduler.schedule()
    second = bench.submit([0] * 15 + [1, 2], scope=b"a")
    bench.scheduler.schedule()
    assert second.cached_tokens == 16
