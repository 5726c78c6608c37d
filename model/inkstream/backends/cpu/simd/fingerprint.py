"""Finds everything in the source that a kernel's machine code depends on.

numba builds into a kernel the functions that it calls and the values of the globals that it reads.
So a module counts by its source and by its globals: a constant by its value, wherever it was
imported from, and a function by the module that defines it. Paths and dates play no part.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types


def fingerprint(kernel: Callable[..., Any]) -> bytes:
    """Equal for two kernels only if they compile to the same code, given the same compiler."""
    return "\0".join(_Walk(kernel.__module__.partition(".")[0]).describe(kernel)).encode()


class _Walk:
    """Visits what a value refers to, without leaving one top-level package."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: set[object] = set()

    def describe(self, value: Any) -> Iterator[str]:
        match value:
            case None | int() | float() | str() | bytes() | range() | Enum():
                yield repr(value)
            case np.ndarray() | np.generic():
                yield f"{value.dtype!r} {value.shape} {value.tobytes().hex()}"
            case np.dtype() | types.Type() | ir.Type() | ir.Constant():
                yield repr(value)
            case tuple() | list():
                yield f"{type(value).__name__} of {len(value)}"
                for item in value:
                    yield from self.describe(item)
            case dict():
                yield from self.describe(list(value.items()))
            case set() | frozenset():
                yield from self.describe(sorted(value))
            case partial():
                yield from self.describe([value.func, value.args, value.keywords])
            case ModuleType():
                yield from self._module(value.__name__)
            case type():
                if issubclass(value, Enum):
                    yield from self.describe(list(value))
                elif issubclass(value, tuple | types.Type):  # kernels can use no other class
                    yield from self._module(value.__module__)
            case _ if hasattr(value, "__wrapped__"):  # a kernel or an intrinsic
                yield from self.describe(value.__wrapped__)
            case FunctionType():
                yield from self._function(value)
            case _ if self._is_ours(type(value).__module__):
                yield from self._module(type(value).__module__)
                yield from self.describe(getattr(value, "__dict__", None))

    def _function(self, function: FunctionType) -> Iterator[str]:
        yield function.__qualname__
        if self._is_ours(function.__module__) and self._is_new(function):
            yield from self._module(function.__module__)
            yield from self.describe(function.__defaults__)
            yield from self.describe([cell.cell_contents for cell in function.__closure__ or ()])

    def _module(self, name: str) -> Iterator[str]:
        if self._is_ours(name) and self._is_new(name):
            module = sys.modules[name]
            yield Path(inspect.getfile(module)).read_text("utf-8")
            for key, value in sorted(vars(module).items()):
                if not key.startswith("__"):
                    yield from self.describe(value)

    def _is_ours(self, module: str) -> bool:
        return module.partition(".")[0] == self._package

    def _is_new(self, item: object) -> bool:
        new = item not in self._seen
        self._seen.add(item)
        return new
