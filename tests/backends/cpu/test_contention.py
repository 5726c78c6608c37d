"""The team shrinks under a busy neighbour and grows back, and the answers stay the same."""

import itertools
import threading
from types import SimpleNamespace

import pytest

from inkstream.backends.cpu.runtime import contention, threads
from inkstream.backends.cpu.runtime.contention import REVIEWS_BEFORE_RETRYING, Governor
from tests.support.models import tiny_model


@pytest.fixture
def govern(monkeypatch):
    """A function that lets a second pass on a made-up machine, and returns the new size."""
    totals = SimpleNamespace(now=0.0, waited=0.0, idle=0.0)
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: totals.now))
    monkeypatch.setattr(contention, "waited_seconds", lambda _: totals.waited)
    monkeypatch.setattr(contention, "idle_seconds", lambda: totals.idle)
    governor = Governor(4)

    def second(waited=0.0, idle=0.0, busy=1.0):
        totals.now += 1
        totals.waited += waited
        totals.idle += idle
        return governor.review([1], busy)

    assert second() == 4
    return second


@pytest.mark.parametrize(("waited", "size"), [(0, 4), (0.3, 4), (0.5, 3), (2, 2), (9, 1), (-9, 4)])
def test_the_team_gives_up_the_cores_that_it_does_not_get(govern, waited, size):
    assert govern(waited=waited) == size


def test_the_team_takes_back_cores_as_they_fall_idle(govern):
    assert govern(waited=3, idle=50) == 1
    assert [govern(idle=idle) for idle in (0, 0.5, 0.9, 9)] == [1, 1, 2, 4]


def test_after_a_false_alarm_only_longer_waits_count_for_a_while(govern):
    assert [govern(waited=0.7), govern(idle=1)] == [3, 4]
    assert {govern(waited=0.7) for _ in range(contention.FALSE_ALARM_REVIEWS)} == {4}
    assert [govern(waited=0.7), govern(idle=1), govern(waited=1)] == [3, 4, 3]


def test_its_own_pauses_are_not_taken_for_a_free_core(govern):
    assert govern(waited=3) == 1
    assert govern(idle=0.9, busy=0.1) == 1
    assert govern(idle=1.9, busy=0.1) == 2


def test_a_full_team_is_tried_now_and_then_though_no_core_is_idle(govern):
    assert govern(waited=3) == 1
    *before, last = (govern() for _ in range(REVIEWS_BEFORE_RETRYING))
    assert (set(before), last) == ({1}, 4)


def test_the_system_reports_waits_and_idle_time():
    assert contention.waited_seconds(threading.get_native_id()) > 0
    assert contention.idle_seconds() > 0
    assert contention.waited_seconds(0) == 0


def test_resizing_after_every_step_changes_no_bit_and_leaves_no_thread(monkeypatch):
    def answer(model):
        return model.generate([1, 2, 3], seed=1, logprobs=2, ignore_eos=True).tokens

    def review(_, members, busy_seconds):
        seen.add(len(members))
        return next(sizes)

    before, seen, sizes = set(threading.enumerate()), set(), itertools.cycle([1, 3, 2])
    with tiny_model(device="cpu", threads=3) as model:
        expected = answer(model)
        monkeypatch.setattr(threads, "REVIEW_SECONDS", 0)
        monkeypatch.setattr(Governor, "review", review)
        assert answer(model) == expected
    assert seen == {1, 2, 3}
    assert set(threading.enumerate()) <= before
