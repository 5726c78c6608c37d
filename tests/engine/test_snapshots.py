"""Where the state of a model with recurrent layers is kept for later prompts."""

import pytest

from inkstream.engine import snapshots
from tests.engine.test_scheduler import Bench


@pytest.mark.parametrize("length", range(24, 60, 5))
@pytest.mark.parametrize("rewritten", [0, 4, 8])
def test_the_next_turn_resumes_near_the_end_of_the_last_prompt(length, rewritten):
    bench = Bench(state_pages=10)
    assert bench.cached([0] * length) == 0
    assert bench.cached([0] * (length - rewritten) + [1] * 20) == (length - 8) // 16 * 16


def test_a_prefix_that_two_prompts_shared_serves_the_third(monkeypatch):
    monkeypatch.setattr(snapshots, "LEAST_SHARED_TOKENS", 32)
    bench = Bench(state_pages=10)
    assert [bench.cached([0] * 35 + [tail] * 30) for tail in (1, 2, 3)] == [0, 0, 32]


@pytest.mark.parametrize(("state_pages", "expected"), [(1, 64), (10, 0)])
def test_only_a_small_state_is_also_kept_along_the_answer(state_pages, expected):
    bench = Bench(state_pages=state_pages)
    first = bench.submit([1] * 5, new_tokens=65, scope=b"a")
    bench.finish()
    assert bench.cached([*first.tokens, 2]) == expected


def test_samples_of_one_prompt_compute_most_of_it_once():
    bench = Bench(chunk_tokens=16, state_pages=10)
    for _ in range(4):
        bench.submit([0] * 74, scope=b"a")
    assert sum(map(sum, bench.finish())) == 64 + 4 * 10


def test_states_take_their_room_in_the_pool():
    bench = Bench(pages=11, state_pages=4)
    for _ in range(3):
        bench.submit([0] * 3, new_tokens=2)
    assert bench.finish() == [[3, 3], [1, 1], [3], [1]]


def test_a_snapshot_that_lost_a_page_is_not_used():
    bench = Bench(pages=11, state_pages=4)
    assert [bench.cached([0] * 30) for _ in range(2)] == [0, 16]
    bench.cached([1] * 40, scope=None)
    assert bench.cached([0] * 30) == 0


def test_a_snapshot_can_be_restored_into_its_own_pages():
    bench = Bench(pages=10, state_pages=4)
    bench.cached([0] * 30)
    assert bench.cached([0] * 70) == 16


def test_a_conversation_outlasts_an_older_one_that_began_alike():
    bench, prompt = Bench(pages=30, state_pages=4), [0] * 16 + [2] * 44
    assert [bench.cached(each) for each in ([0] * 17, [1] * 17, prompt)] == [0, 0, 0]
    pool = bench.scheduler.pool
    pool.release([pool.allocate() for _ in range(pool.size - 7)])  # leaves 3 pages and a snapshot
    assert bench.cached(prompt) == 48


def test_a_conversation_outlasts_one_that_began_alike_at_the_same_time():
    bench, prompt = Bench(pages=30, state_pages=4), [0] * 16 + [2] * 44
    for each in ([0] * 17, [1] * 17, prompt):
        bench.submit(each, scope=b"a")
    bench.finish()
    pool = bench.scheduler.pool
    pool.release([pool.allocate() for _ in range(pool.size - 7)])
    assert bench.cached(prompt) == 48
