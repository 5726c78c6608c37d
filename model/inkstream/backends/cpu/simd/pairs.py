"""Integer arithmetic on pairs of int16, which is exact and twice as fast as float32 or more.

Each lane of a vector of int32 is taken as two halves. Halves wrap around, as lanes do.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from inkstream.backends.cpu.simd.compiler import intrinsic
from inkstream.backends.cpu.simd.pointers import call_llvm
from inkstream.backends.cpu.simd.vectors import INTEGERS, LANES, Vector, repeat, shuffle

_BITS = 32 * LANES
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _vector_of(bits: int) -> Any:
    return ir.VectorType(ir.IntType(bits), _BITS // bits)


def _load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


@intrinsic
def repeat_pair(_: Any, pointer: Any) -> Any:
    """Two int16, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return repeat(builder, _load(builder, values[0], cgutils.int32_t))

    return INTEGERS(pointer), emit


@intrinsic
def load_pairs(_: Any, pointer: Any) -> Any:
    """32 halves, from as many int16 or uint8."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = ir.VectorType(ir.IntType(pointer.dtype.bitwidth), 2 * LANES)
        halves = builder.zext(_load(builder, values[0], stored), _vector_of(16))
        return builder.bitcast(halves, _vector_of(32))

    return INTEGERS(pointer), emit


def _operation(bits: int, build: Callable[..., Any]) -> Callable[[Vector, Vector], Vector]:
    """`build` is given the two vectors as elements of so many bits."""

    @intrinsic
    def operate(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = (builder.bitcast(value, _vector_of(bits)) for value in values)
            return builder.bitcast(build(context, builder, *operands), _vector_of(32))

        return INTEGERS(INTEGERS, INTEGERS), emit

    return operate


def _fenced(builder: Any, sums: Any) -> Any:
    """Without the fence, LLVM regroups a tile's sums and runs out of registers."""
    bits = builder.bitcast(sums, _FLOATS)
    return call_llvm(builder, f"llvm.arithmetic.fence.v{LANES}f32", _FLOATS, bits)


def _add(context: Any, builder: Any, left: Any, right: Any) -> Any:
    return _fenced(builder, builder.add(left, right))


def _features(context: Any) -> list[str]:
    return list(context.codegen().magic_tuple()[2].split(","))


@intrinsic
def has_wide_registers(_: Any) -> Any:
    """Whether the processor has 32 registers that each hold a whole vector. It is a constant."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_constant(types.boolean, "+avx512bw" in _features(context))

    return types.boolean(), emit


def _dot_neighbours(avx512: str, avx2: str, extend_left: str) -> Callable[..., Any]:
    """x86 has instructions for this, which LLVM does not reliably find by itself."""

    def build(context: Any, builder: Any, left: Any, right: Any) -> Any:
        features = _features(context)
        count, wider = left.type.count, ir.IntType(2 * left.type.element.width)
        if "+avx512bw" in features:
            sums = ir.VectorType(wider, count // 2)
            return call_llvm(builder, f"llvm.x86.avx512.{avx512}.512", sums, left, right)
        if "+avx2" in features:
            sums, parts = ir.VectorType(wider, count // 4), []
            for lanes in ([*range(count // 2)], [*range(count // 2, count)]):
                operands = (shuffle(builder, side, side, lanes) for side in (left, right))
                parts.append(call_llvm(builder, f"llvm.x86.avx2.{avx2}", sums, *operands))
            return shuffle(builder, parts[0], parts[1], [*range(count // 2)])
        wide = ir.VectorType(wider, count)
        terms = builder.mul(getattr(builder, extend_left)(left, wide), builder.sext(right, wide))
        even, odd = (shuffle(builder, terms, terms, [*range(first, count, 2)]) for first in (0, 1))
        return builder.add(even, odd)

    return build


add_lanes = _operation(32, _add)
add_halves = _operation(16, _add)
multiply_halves = _operation(16, lambda context, builder, left, right: builder.mul(left, right))

dot_halves = _operation(16, _dot_neighbours("pmaddw.d", "pmadd.wd", "sext"))
"""In each lane, the dot product of the halves."""

dot_bytes = _operation(8, _dot_neighbours("pmaddubs.w", "pmadd.ub.sw", "zext"))
"""In each half, the dot product of unsigned bytes with signed ones. It must fit an int16."""
