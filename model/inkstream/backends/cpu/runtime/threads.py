"""The threads that run a step: the caller's own, and helpers that never take the GIL."""

import os
import threading
import time

import numpy as np

from inkstream.backends.cpu.records import Records
from inkstream.backends.cpu.runtime.contention import REVIEW_SECONDS, Governor
from inkstream.backends.cpu.runtime.tasks import work
from inkstream.backends.cpu.runtime.waiting import (
    BOARD_SIZE,
    DISMISSED,
    READ_END,
    SLEEPERS,
    WRITE_END,
)

PIPE_BYTES = 65536


class Team:
    """At most `threads` threads, and fewer while other programs need the cores.

    `records` are the arrays that `work` takes. They are changed in place between steps.
    """

    def __init__(self, threads: int, *records: Records) -> None:
        self._board = np.zeros(BOARD_SIZE, np.int64)
        self._arguments: tuple[Records, ...] = (*records, self._board.ctypes.data)
        self._work(0)  # an empty step, which compiles the kernels or loads them
        self._governor = Governor(threads)
        self._busy_seconds = 0.0
        self._board[[READ_END, WRITE_END]] = os.pipe()
        self._helpers: list[threading.Thread] = []
        self._start_helpers(threads - 1)

    def run_step(self) -> None:
        began = time.monotonic()
        self._work(0)
        self._busy_seconds += time.monotonic() - began
        if self._busy_seconds >= REVIEW_SECONDS:
            self._review_size()

    def close(self) -> None:
        self._dismiss_helpers()
        os.close(self._board[READ_END])
        os.close(self._board[WRITE_END])

    def _review_size(self) -> None:
        members = [threading.current_thread(), *self._helpers]
        size = self._governor.review([each.native_id or 0 for each in members], self._busy_seconds)
        self._busy_seconds = 0.0
        if size != len(members):
            self._dismiss_helpers()
            self._start_helpers(size - 1)

    def _start_helpers(self, count: int) -> None:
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
