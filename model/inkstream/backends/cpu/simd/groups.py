"""Dot products of bytes, for two groups of inputs in each lane. A group's sum must fit an int16.

A term is a vector of weights times a vector of activations. AVX2 sums each half of a lane apart, so
a term has two bytes of each group. VNNI and Arm sum a lane's four bytes, a quad, so their terms
take the two groups in turn. Formats write their bytes as halves, and `arrange` them for the host.

                  halves                        quads
    term 0    | a0 a1 | b0 b1 |             | a0 a1 a2 a3 |
    term 1    | a2 a3 | b2 b3 |             | b0 b1 b2 b3 |
"""

from typing import Any, TypeAlias

from numba import types

from inkstream.backends.cpu.simd.compiler import inlined, intrinsic
from inkstream.backends.cpu.simd.instruction_sets.choice import HOST
from inkstream.backends.cpu.simd.pairs import (
    accumulation,
    add_halves,
    dot_bytes,
    repeat_pair,
)
from inkstream.backends.cpu.simd.pointers import Pointer
from inkstream.backends.cpu.simd.vectors import Vector, load, shuffle, store

GroupSums: TypeAlias = Any
"""Running sums: a vector of halves, or with quads a vector for each group."""

QUADS = HOST.add_dot_quads is not None

SIGNED_WEIGHTS = HOST.signed_weights
"""Otherwise weights are unsigned. Activations are always signed."""

ROWS_IN_REGISTERS = 2 if QUADS and HOST.registers < 16 else 4
"""How many rows can have their `GroupSums` in registers at once, beside their totals."""


def _same_halves(builder: Any, first: Any, second: Any, half: int) -> Any:
    """From each pair of int16, one half of `first` and then the same half of `second`."""
    count = first.type.count
    lanes = [side + pair + half for pair in range(0, count, 2) for side in (0, count)]
    return shuffle(builder, first, second, lanes)


@intrinsic
def _transposed(_: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        halves = [_same_halves(builder, values[0], values[1], half) for half in range(2)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(first, 2)(first, second), emit


@inlined
def arrange(first: Pointer, second: Pointer) -> None:
    """Reorder two consecutive terms in place. Each is 16 int16, which hold 16 groups' bytes."""
    if QUADS:
        even, odd = _transposed(load(first), load(second))
        store(first, even)
        store(second, odd)


@inlined
def arranged(term: int, group: int) -> tuple[int, int]:
    """The term and the half to which `arrange` moves the two bytes of a lane's group, 0 or 1."""
    return (term - term % 2 + group, term % 2) if QUADS else (term, group)


if HOST.add_dot_quads:
    _add_dot_quads = accumulation(8, HOST.add_dot_quads)

    @inlined
    def start_groups(pair: Pointer) -> GroupSums:
        """Sums that begin at two int16."""
        return repeat_pair(pair), repeat_pair(pair + 1)  # only the low halves count

    @inlined
    def add_to_groups(sums: GroupSums, weights: Vector, activations: Vector) -> GroupSums:
        """Add the next term. There must be an even number of them."""
        return sums[1], _add_dot_quads(sums[0], weights, activations)

    @inlined
    def finish_groups(sums: GroupSums) -> Vector:
        """The two groups' sums, as halves."""
        return (sums[0] & 0xFFFF) + (sums[1] << 16)

else:

    @inlined
    def start_groups(pair: Pointer) -> GroupSums:
        return repeat_pair(pair)

    @inlined
    def add_to_groups(sums: GroupSums, weights: Vector, activations: Vector) -> GroupSums:
        return add_halves(sums, dot_bytes(weights, activations))

    @inlined
    def finish_groups(sums: GroupSums) -> Vector:
        return sums
