"""A clock for timing steps, which stands still while its thread waits for another model's."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Waits(threading.local):
    seconds = 0.0


_waits = _Waits()


def own_seconds() -> float:
    return time.perf_counter() - _waits.seconds


@contextmanager
def stopped() -> Iterator[None]:
    began = time.perf_counter()
    try:
        yield
    finally:
        _waits.seconds += time.perf_counter() - began
