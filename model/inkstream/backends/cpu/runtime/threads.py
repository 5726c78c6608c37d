"""The threads that run a step: the caller's own, and helpers that never take the GIL."""

import os
import threading
from collections.abc import Callable
from functools import partial

from inkstream.backends.cpu.records import Records
from inkstream.backends.cpu.runtime.tasks import DISMISSED, work


class Team:
    """`records` are the arrays that `work` takes. They are changed in place between steps."""

    def __init__(self, threads: int, *records: Records) -> None:
        self._work: Callable[[int, int], None] = partial(work, *records)
        self._listen, self._ring = os.pipe()
        self.run_step()  # an empty one, which compiles the kernels or loads them
        self._helpers = [
            threading.Thread(target=self._work, args=(thread, self._listen), daemon=True)
            for thread in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def run_step(self) -> None:
        self._work(0, self._ring)

    def close(self) -> None:
        # Closing the pipe would not do: a forked child keeps it open.
        os.write(self._ring, bytes([DISMISSED] * len(self._helpers)))
        for helper in self._helpers:
            helper.join()
        os.close(self._ring)
        os.close(self._listen)
