"""Describes an unexpected error for a log, without anything that a user wrote or was told."""

from traceback import format_tb

import torch

_ABOUT_THE_MACHINE = (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError)


def trace_of(error: BaseException) -> str:
    """The traceback with its causes. Most messages are left out, as they may quote a value."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return "\nwhich led to\n".join(map(_describe, reversed(chain)))


def _describe(error: BaseException) -> str:
    message = f": {error}" if isinstance(error, _ABOUT_THE_MACHINE) else ""
    frames = "".join(format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__qualname__}{message}"
