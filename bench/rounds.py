"""Times one model's contenders in interleaved rounds, and skips what the results already hold."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from statistics import median

from contenders import Contender
from inkstream.errors import InkstreamError
from inkstream_cli.benchmarking.prompter import Prompter
from inkstream_cli.benchmarking.workloads import QUESTION, Workload
from memory import megabytes
from processes import Process
from results import ONE_STREAM, OURS, RESIDENT, START, Reading, Results, best_peer, shown

IN_THE_RUNNING = 0.8
"""A peer with less than this share of the best peer's speed on a workload is not timed again."""

IDLE_MIB = 0.6 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
"""The most memory that contenders may hold while they wait for their turn."""

WAKE_UP = Workload(clients=1, requests=1, prompt_tokens=4, new_tokens=3)
"""Comes before each timing, since the system may page out the weights of an idle process."""


class Pool:
    """Keeps contenders alive between their turns, as far as memory allows."""

    def __init__(self) -> None:
        self.running: dict[Contender, Process] = {}
        self._exits: dict[Contender, ExitStack] = {}

    def start(self, contender: Contender) -> Process:
        while sum(megabytes(each.pid, "VmRSS") for each in self.running.values()) > IDLE_MIB:
            self.stop(next(reversed(self.running)))  # turns go round, so the newest waits longest
        exits = self._exits[contender] = ExitStack()
        process = self.running[contender] = exits.enter_context(contender.start())
        return process

    def stop(self, contender: Contender) -> None:
        self.running.pop(contender, None)
        self._exits.pop(contender, ExitStack()).close()

    def close(self) -> None:
        for contender in list(self._exits):
            self.stop(contender)


class Rounds:
    def __init__(
        self, model: str, workloads: Mapping[str, Workload], prompter: Prompter, results: Results
    ) -> None:
        self.failed: set[Contender] = set()
        self._model = model
        self._workloads = workloads
        self._prompter = prompter
        self._results = results
        self._pool = Pool()
        self._loaded: set[int] = set()
        """The processes whose memory holds more than one stream needs."""

    def run(self, contenders: list[Contender], rounds: int) -> None:
        with closing(self._pool):
            for number, workload, contender in self._turns(contenders, rounds):
                try:
                    self._time(contender, workload, number)
                except (InkstreamError, OSError) as error:
                    print(f"{self._model}, {contender.label} FAILED: {error}", file=sys.stderr)
                    self.failed.add(contender)
                    self._pool.stop(contender)

    def _turns(
        self, contenders: list[Contender], rounds: int
    ) -> Iterator[tuple[int, str, Contender]]:
        """Rivals follow each other closely, and swap places from one round to the next."""
        for number in range(1, rounds + 1):
            order = contenders if number % 2 else contenders[::-1]
            for workload in self._workloads:
                for contender in sorted(order, key=lambda each: -each.bits):
                    if self._is_due(contender, workload, number):
                        yield number, workload, contender

    def _is_due(self, contender: Contender, workload: str, number: int) -> bool:
        if workload not in contender.workloads or contender in self.failed:
            return False
        name, bits, setting, *_ = contender
        own = self._results.where(
            model=self._model, bits=bits, name=name, setting=setting, figure=workload
        )
        if any(each.round == number for each in own):
            return False
        if name == OURS or not own:
            return True
        best = best_peer(self._results.standings(self._model, bits, workload))
        return median(each.value for each in own) >= IN_THE_RUNNING * best

    def _time(self, contender: Contender, name: str, number: int) -> None:
        def record(figure: str, value: float) -> None:
            who = (self._model, contender.bits, contender.name, contender.setting)
            self._results.add(Reading(*who, figure, number, value))

        if not (process := self._pool.running.get(contender)):
            process = self._pool.start(contender)
            record(START, process.start_seconds)
        workload = self._workloads[name]
        process.time(WAKE_UP, [self._wake_up_prompt(workload)])
        rate, first_token_ms = process.time(workload, self._prompter.prompts(workload, number))
        speed = 1000 / first_token_ms if name == "long" else rate
        record(name, speed)
        if name not in ONE_STREAM:
            self._loaded.add(process.pid)
        elif process.pid not in self._loaded:
            record(RESIDENT, megabytes(process.pid, "VmRSS"))
        turn = f"{self._model}, round {number}, {name}, {contender.bits} bits"
        print(f"{turn}, {contender.label}: {shown(name, speed)}", file=sys.stderr)

    def _wake_up_prompt(self, workload: Workload) -> list[int]:
        """Before questions, it leaves the template's beginning in everybody's cache alike."""
        if workload.prompt_tokens == QUESTION:
            return self._prompter.ask("Hi")
        return self._prompter.text[: WAKE_UP.prompt_tokens]
