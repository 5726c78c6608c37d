"""The threads that run a step: the caller's own, and helpers that never take the GIL."""

import os
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from inkstream.backends.cpu.records import Records
from inkstream.backends.cpu.runtime.tasks import work
from inkstream.backends.cpu.runtime.waiting import BOARD_SIZE, DISMISSED, READ_END, WRITE_END


class Team:
    """`records` are the arrays that `work` takes. They are changed in place between steps."""

    def __init__(self, threads: int, *records: Records) -> None:
        self._board = np.zeros(BOARD_SIZE, np.int64)
        self._work: Callable[[int], None] = partial(work, *records, self._board.ctypes.data)
        self.run_step()  # an empty one, which compiles the kernels or loads them
        self._board[[READ_END, WRITE_END]] = os.pipe()
        self._helpers = [
            threading.Thread(target=self._help, args=(thread,), daemon=True)
            for thread in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def run_step(self) -> None:
        self._work(0)

    def close(self) -> None:
        self._board[DISMISSED] = True
        # Closing the pipe would not wake the helpers: a forked child keeps it open.
        os.write(self._board[WRITE_END], bytes(len(self._helpers)))
        for helper in self._helpers:
            helper.join()
        os.close(self._board[READ_END])
        os.close(self._board[WRITE_END])

    def _help(self, thread: int) -> None:
        """A method, so that a running helper keeps the board alive."""
        self._work(thread)
