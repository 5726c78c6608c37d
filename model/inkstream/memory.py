"""Gives freed memory back to the system, which glibc does not do by itself."""

import ctypes

IDLE_SECONDS = 2.0
"""How long there is no work before that is done."""

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it


def release_free_memory() -> None:
    if _malloc_trim:
        _malloc_trim(0)
