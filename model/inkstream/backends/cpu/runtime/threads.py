"""The threads that run a step: the caller's own, and helpers that never take the GIL.

Each model has a team, and all the teams of a process share its cores: one steps while the helpers
of the others sleep.
"""

import os
import threading
import time

import numpy as np
from numpy.typing import NDArray

from inkstream.backends.cpu.records import Records
from inkstream.backends.cpu.runtime.contention import REVIEW_SECONDS, Governor
from inkstream.backends.cpu.runtime.tasks import work
from inkstream.backends.cpu.runtime.turns import Turns
from inkstream.backends.cpu.runtime.waiting import (
    BOARD_SIZE,
    DISMISSED,
    READ_END,
    RESTING,
    SLEEPERS,
    WRITE_END,
)

PIPE_BYTES = 65536


class _Crew:
    """The teams that asked for the same number of threads. They shrink and grow together."""

    def __init__(self, threads: int) -> None:
        self.size = threads
        self.teams: set[Team] = set()
        self._governor = Governor(threads)
        self._busy_seconds = 0.0

    def count_step(self, seconds: float) -> None:
        self._busy_seconds += seconds
        if self._busy_seconds >= REVIEW_SECONDS:
            members = [thread for team in self.teams.copy() for thread in team.thread_ids]
            self.size = self._governor.review(members, self._busy_seconds)
            self._busy_seconds = 0.0


class _Cores:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)  # which has none of the threads

    def reset(self) -> None:
        self.turns = Turns()
        self.crews: dict[int, _Crew] = {}
        self._board = np.zeros(BOARD_SIZE, np.int64)

    def hand_to(self, board: NDArray[np.int64]) -> None:
        """The helpers that linger for the last team's next step go to sleep at once."""
        if board is not self._board:
            self._board[RESTING], board[RESTING] = True, False
            self._board = board


_cores = _Cores()


class Team:
    """At most `threads` threads, and fewer while other programs need the cores.

    `records` are the arrays that `work` takes. They are changed in place between steps.
    """

    def __init__(self, threads: int, *records: Records) -> None:
        self._board = np.zeros(BOARD_SIZE, np.int64)
        self._arguments: tuple[Records, ...] = (*records, self._board.ctypes.data)
        self._work(0)  # an empty step, which compiles the kernels or loads them
        self._crew = _cores.crews.setdefault(threads, _Crew(threads))
        self._caller = threading.current_thread()
        self._board[[READ_END, WRITE_END]] = os.pipe()
        self._helpers: list[threading.Thread] = []
        self._start_helpers(self._crew.size - 1)
        self._crew.teams.add(self)

    def run_step(self) -> None:
        with _cores.turns:
            _cores.hand_to(self._board)
            crew = self._crew
            if self._size != crew.size:
                self._dismiss_helpers()
                self._start_helpers(crew.size - 1)
            began = time.monotonic()
            self._work(0)
            self._caller = threading.current_thread()
            crew.count_step(time.monotonic() - began)

    @property
    def thread_ids(self) -> list[int]:
        return [each.native_id or 0 for each in (self._caller, *self._helpers)]

    def close(self) -> None:
        self._crew.teams.discard(self)
        self._dismiss_helpers()
        os.close(self._board[READ_END])
        os.close(self._board[WRITE_END])

    def _start_helpers(self, count: int) -> None:
        self._size = 1 + count
        self._board[DISMISSED] = False
        for thread in range(1, count + 1):
            helper = threading.Thread(
                target=self._work, args=(thread,), name="inkstream-helper", daemon=True
            )
            try:
                helper.start()
            except RuntimeError:  # the system has no thread to spare, and steps need none
                return
            self._helpers.append(helper)

    def _dismiss_helpers(self) -> None:
        self._board[DISMISSED] = True
        # Closing the pipe would not wake the helpers: a forked child keeps it open.
        os.write(self._board[WRITE_END], bytes(len(self._helpers)))
        while self._helpers:
            self._helpers.pop().join()
        self._board[SLEEPERS] = 0
        # Helpers that were awake have left their bytes. One more makes sure that this read returns.
        os.write(self._board[WRITE_END], bytes(1))
        os.read(self._board[READ_END], PIPE_BYTES)

    def _work(self, thread: int) -> None:
        """A method, so that a running helper keeps the board alive."""
        arguments = (*self._arguments, thread)
        work(*arguments)
