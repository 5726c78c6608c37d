"""Lets a forked child use torch while it loads a model.

OpenMP keeps a pool of workers for each thread that has used it. A child inherits the pool of the
thread that forked, but not the workers, and would wait for them for ever. Threads that the child
starts, such as an engine's, get new pools.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PF_FORKNOEXEC = 0x40
"""Linux's flag for a process that has been forked and has not run a new program since."""

_IMPORTED_BY = os.getpid()


@contextmanager
def fork_safe() -> Iterator[None]:
    """In a forked child, keep torch from using the calling thread's pool."""
    torch = sys.modules.get("torch")  # if the parent never imported it, there is no pool
    if torch is None or not _is_forked():
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _is_forked() -> bool:
    try:  # the fork may have come before this module was imported
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
        flags = int(after_name.split()[6])
    except OSError:
        flags = 0
    return bool(flags & PF_FORKNOEXEC) or os.getpid() != _IMPORTED_BY
