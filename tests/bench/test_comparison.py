"""The order and bookkeeping of bench/compare.py, with contenders that only state their speed."""

import os
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from contenders import Contender
from inkstream.errors import InkstreamError
from inkstream_cli.benchmarking.prompter import Prompter
from inkstream_cli.benchmarking.workloads import WORKLOADS
from processes import Process, Timing
from report import report
from results import Results
from rounds import WAKE_UP, Rounds
from tests.support.chat import chat_tokenizer


class Race:
    def __init__(self, file):
        self.file, self.turns, self.prompts, self.alive, self.starts = file, [], [], set(), 0

    def contender(self, name, *speeds):
        remaining = iter(speeds)

        def time(workload, prompts):
            if workload == WAKE_UP:
                return Timing(1, 1)
            self.turns.append(name)
            self.prompts.append(prompts)
            if isinstance(speed := next(remaining), BaseException):
                raise speed
            return Timing(speed, 1)

        @contextmanager
        def start():
            self.starts += 1
            self.alive.add(name)
            yield Process(os.getpid(), 1.5, time)
            self.alive.remove(name)

        return Contender(name, 8, "", ("chat",), start)

    def run(self, rounds, *contenders):
        prompter = Prompter(chat_tokenizer(), "")
        timing = Rounds("smol", {"chat": WORKLOADS["chat"]}, prompter, Results(self.file))
        timing.run(list(contenders), rounds)
        return timing


@pytest.fixture
def race(tmp_path):
    race = Race(tmp_path / "results.jsonl")
    yield race
    assert not race.alive


def test_rivals_alternate_on_the_same_prompts_and_a_laggard_is_timed_once(race, capsys, tmp_path):
    ours, close = race.contender("Inkstream", 300, 900, 200), race.contender("A", 100, 120, 150)
    race.run(3, ours, close, race.contender("B<", 60))
    assert race.turns == ["Inkstream", "A", "B<", "A", "Inkstream", "Inkstream", "A"]
    assert race.prompts[0] == race.prompts[2] != race.prompts[3] == race.prompts[4]
    assert race.starts == 3
    report(Results(race.file), tmp_path / "chart.svg")
    assert capsys.readouterr().out.splitlines()[-5:-1] == [
        "| Inkstream, 8 bits | 300 (3) |",
        "| A | 120 (3) |",
        "| B< | 60 (1) |",
        "| over the best peer | **2.50x** |",
    ]
    assert {"B<", "300"} <= set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


def test_a_run_that_was_cut_off_goes_on_where_it_stopped(race):
    with pytest.raises(KeyboardInterrupt):
        race.run(1, race.contender("Inkstream", 1), race.contender("A", KeyboardInterrupt()))
    race.run(2, race.contender("Inkstream", 2), race.contender("A", 3, 4))
    taken = [
        (each.name, each.round, each.value) for each in Results(race.file).where(figure="chat")
    ]
    assert taken == [("Inkstream", 1, 1), ("A", 1, 3), ("A", 2, 4), ("Inkstream", 2, 2)]


def test_the_others_go_on_without_a_contender_that_fails(race):
    broken = race.contender("A", InkstreamError("no"))
    assert race.run(2, broken, race.contender("Inkstream", 1, 2)).failed == {broken}
    assert race.turns == ["A", "Inkstream", "Inkstream"]


def test_contenders_make_way_when_memory_is_short(race, monkeypatch):
    monkeypatch.setattr("rounds.IDLE_MIB", 0)
    race.run(2, race.contender("Inkstream", 1, 1), race.contender("A", 1, 1))
    assert race.starts == 3
