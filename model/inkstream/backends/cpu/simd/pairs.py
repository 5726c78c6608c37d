"""Integer arithmetic on pairs of int16, which is exact and twice as fast as float32 or more.

Each lane of a vector of int32 is taken as two halves. Halves wrap around, as lanes do.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from inkstream.backends.cpu.simd.compiler import inlined, intrinsic
from inkstream.backends.cpu.simd.instruction_sets.choice import HOST
from inkstream.backends.cpu.simd.instruction_sets.portable import Emitter, elements, fenced
from inkstream.backends.cpu.simd.pointers import Pointer
from inkstream.backends.cpu.simd.vectors import INTEGERS, LANES, Vector, repeat


def _load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


@intrinsic
def repeat_pair(_: Any, pointer: Any) -> Any:
    """Two int16, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return repeat(builder, _load(builder, values[0], ir.IntType(32)))

    return INTEGERS(pointer), emit


@intrinsic
def load_pairs(_: Any, pointer: Any) -> Any:
    """32 halves, from as many int16 or uint8."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = ir.VectorType(ir.IntType(pointer.dtype.bitwidth), 2 * LANES)
        halves = ir.VectorType(ir.IntType(16), 2 * LANES)
        return elements(builder, builder.zext(_load(builder, values[0], stored), halves), 32)

    return INTEGERS(pointer), emit


def _operation(bits: int, build: Emitter) -> Callable[[Vector, Vector], Vector]:
    """`build` is given the two vectors as elements of so many bits."""

    @intrinsic
    def operate(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = (elements(builder, value, bits) for value in values)
            return elements(builder, build(builder, *operands), 32)

        return INTEGERS(INTEGERS, INTEGERS), emit

    return operate


def accumulation(bits: int, build: Emitter) -> Callable[[Vector, Vector, Vector], Vector]:
    """Like `_operation`, with int32 sums before the two vectors."""

    @intrinsic
    def accumulate(_: Any, sums: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = (elements(builder, value, bits) for value in values[1:])
            return build(builder, values[0], *operands)

        return INTEGERS(INTEGERS, INTEGERS, INTEGERS), emit

    return accumulate


def _add(builder: Any, left: Any, right: Any) -> Any:
    return fenced(builder, builder.add(left, right))


add_lanes = _operation(32, _add)
add_halves = _operation(16, _add)
multiply_halves = _operation(16, ir.IRBuilder.mul)

dot_halves = _operation(16, HOST.dot_halves)
"""In each lane, the dot product of the halves."""

dot_bytes = _operation(8, HOST.dot_bytes)
"""In each half, the dot product of unsigned bytes with signed ones. It must fit an int16."""

look_up_bytes = _operation(8, HOST.look_up_bytes)
"""Each byte of the second vector, from 0 to 15, picks from the first: 16 bytes, four times over."""


@inlined
def _dot_then_add(sums: Vector, left: Vector, right: Vector) -> Vector:
    return add_lanes(sums, dot_halves(left, right))


add_dot_halves = accumulation(16, HOST.add_dot_halves) if HOST.add_dot_halves else _dot_then_add
"""`sums` plus `dot_halves` of the other two."""


@intrinsic
def _add_dot_own_pair(_: Any, sums: Any, pair: Any, right: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        assert HOST.add_dot_pair
        halves = _load(builder, values[1], ir.VectorType(ir.IntType(16), 4))
        return HOST.add_dot_pair(builder, values[0], halves, elements(builder, values[2], 16))

    return INTEGERS(INTEGERS, pair, INTEGERS), emit


@inlined
def _add_dot_repeated_pair(sums: Vector, pair: Pointer, right: Vector) -> Vector:
    return add_dot_halves(sums, repeat_pair(pair), right)


add_dot_pair = _add_dot_own_pair if HOST.add_dot_pair else _add_dot_repeated_pair
"""`add_dot_halves` with the two int16 at a pointer in every lane. Two more must be readable."""
