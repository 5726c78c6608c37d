"""Describes an unexpected error for a log, without anything that a user wrote or was told."""

import sys
from traceback import format_tb


def trace_of(error: BaseException) -> str:
    """The traceback with its causes. Most messages are left out, as they may quote a value."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return "\nwhich led to\n".join(map(_describe, reversed(chain)))


def _describe(error: BaseException) -> str:
    message = f": {error}" if _is_about_the_machine(error) else ""
    frames = "".join(format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__qualname__}{message}"


def _is_about_the_machine(error: BaseException) -> bool:
    torch = sys.modules.get("torch")  # a CPU back end may be running without it
    of_torch = (torch.OutOfMemoryError, torch.AcceleratorError) if torch else ()
    return isinstance(error, (MemoryError, *of_torch))
