"""A model as the kernels run it, in plain data that holds for any process and any capacity."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inkstream.backends.cpu.records import ADDRESS, INSTRUCTION, Records

EXACT = "exact"
"""The name of the program whose results are the model's."""
DRAFT = "draft"
"""The name of the program of the 4-bit copy, if there is one."""


class Rope(NamedTuple):
    frequencies: list[float]
    gain: float
    switch: int
    """If not 0, the row at which positions start again, with `long_frequencies`."""
    long_frequencies: list[float]


@dataclass(frozen=True)
class Image:
    """Programs, and the memory that they use, by the addresses under which they know it."""

    programs: dict[str, Records]
    """They share all memory, the KV pages included."""
    constants: dict[int, NDArray[np.uint8]]
    """Packed matrices, norms and biases. A back end reads them in place."""
    buffers: dict[int, int]
    """The bytes that each row of a step takes in a buffer of activations."""
    ropes: dict[int, Rope]
    """What each RoPE table is computed from."""


def placeholder(number: int) -> int:
    """An address for memory that each back end reserves for itself. No process has it."""
    return 2**60 + number * 2**40


def relocated(program: Records, moves: Mapping[int, int]) -> Records:
    """A copy of a program, for regions that have moved from each key of `moves` to its value."""
    old, new = np.array(sorted({0: 0, **moves}.items()), np.int64).T
    program = program.copy()
    for name, values, is_address in _integer_fields(program, INSTRUCTION):
        if is_address:
            values += (new - old)[old.searchsorted(values, side="right") - 1]
        else:
            assert values.max() < old[1], f"{name} holds an address, so records.py must star it"
    return program


def _integer_fields(
    records: Records, dtype: np.dtype[np.void]
) -> Iterator[tuple[str, NDArray[np.int64], bool]]:
    for name in dtype.names or ():
        if dtype[name].names:
            yield from _integer_fields(records[name], dtype[name])
        elif dtype[name] == np.int64:
            yield name, records[name], dtype[name].metadata == ADDRESS.metadata
