"""The models of one process run their steps one at a time, and get equal time."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from types import SimpleNamespace

import pytest

from inkstream.backends.clock import own_seconds
from inkstream.backends.cpu.runtime import threads, turns
from inkstream.backends.cpu.runtime.waiting import SLEEPERS
from tests.support.models import VARIANTS, tiny_model
from tests.support.serving import wait_until


@pytest.mark.parametrize("head_start", [0, 50])
def test_short_steps_get_as_much_time_as_long_ones_and_idleness_earns_little(
    monkeypatch, head_start
):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: clock.now))
    lock, steps, end = turns.Turns(), [], clock.now + head_start + 4
    started, finished = threading.Event(), threading.Event()

    def run(seconds):
        while not finished.is_set():
            with lock:
                clock.now += seconds
                if clock.now >= end - 4:
                    started.set()
                    wait_until(lambda: lock._waiting or finished.is_set())
                    steps.append(seconds)
                if clock.now >= end:
                    finished.set()
        clock.now += 1  # its grace is over

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, 0.125)
        started.wait()
        pool.submit(run, 2**-6).result()
        first.result()
    assert steps.count(0.125) * 0.125 == pytest.approx(2, abs=0.25)
    assert max(sum(turn) for _, turn in groupby(steps)) < 0.35


def test_two_models_never_step_at_once_keep_their_answers_and_then_sleep(monkeypatch):
    def answer(model):
        return model.generate([1], seed=1, logprobs=2, max_new_tokens=300, ignore_eos=True).tokens

    def alone(*arguments):
        if arguments[-1]:  # a helper
            return work(*arguments)
        assert stepping.acquire(blocking=False)
        work(*arguments)
        return stepping.release()

    work, stepping = threads.work, threading.Lock()
    with (
        tiny_model(device="cpu", threads=2) as one,
        tiny_model(VARIANTS["llama"], device="cpu", threads=2) as other,
        ThreadPoolExecutor(4) as pool,
    ):
        models = [one, other, one, other]
        solo = list(map(answer, models))
        monkeypatch.setattr(threads, "work", alone)
        assert list(pool.map(answer, models)) == solo
        teams = [model.engine.backend._team for model in (one, other)]
        wait_until(lambda: all(team._board[SLEEPERS] == len(team._helpers) for team in teams))


def test_a_callback_may_use_another_model():
    with tiny_model(device="cpu") as outer, tiny_model(device="cpu") as inner:
        answers = []
        outer.generate(
            "a", max_new_tokens=1, on_token=lambda _: answers.append(inner.generate("b"))
        )
    assert len(answers) == 1


def test_a_wait_for_the_cores_is_not_taken_for_a_slow_step(monkeypatch):
    def timed_step():
        began = own_seconds()
        with lock:
            return own_seconds() - began

    lock, now = turns.Turns(), [0.0]
    monkeypatch.setattr(
        "inkstream.backends.clock.time", SimpleNamespace(perf_counter=lambda: now[0])
    )
    with ThreadPoolExecutor(1) as thread:
        with lock:
            seconds = thread.submit(timed_step)
            wait_until(lambda: lock._changed._waiters)
            now[0] += 5
        assert seconds.result() == 0
