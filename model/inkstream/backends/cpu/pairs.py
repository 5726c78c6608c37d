"""The integer multiply-and-add of pairs, which runs at twice the rate of float32 and is exact."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from inkstream.backends.cpu.compiler import intrinsic
from inkstream.backends.cpu.memory import call_llvm
from inkstream.backends.cpu.panels import LINE
from inkstream.backends.cpu.vectors import INTEGERS, LANES, repeat, shuffle

_SHORTS = ir.VectorType(ir.IntType(16), LINE)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _load_line(builder: Any, pointer: Any, element: Any) -> Any:
    """A line of int8 or int16, as int16."""
    line = _load(builder, pointer, ir.VectorType(ir.IntType(element.bitwidth), LINE))
    return builder.sext(line, _SHORTS)


def _multiply_pairs(context: Any, builder: Any, left: Any, right: Any) -> Any:
    """x86 has an instruction for this, which LLVM does not reliably find by itself."""
    features = context.codegen().magic_tuple()[2].split(",")
    if "+avx512bw" in features:
        sums = ir.VectorType(cgutils.int32_t, LANES)
        return call_llvm(builder, "llvm.x86.avx512.pmaddw.d.512", sums, left, right)
    if "+avx2" in features:
        sums, halves = ir.VectorType(cgutils.int32_t, LANES // 2), []
        for lanes in ([*range(LANES)], [*range(LANES, LINE)]):
            operands = (shuffle(builder, side, side, lanes) for side in (left, right))
            halves.append(call_llvm(builder, "llvm.x86.avx2.pmadd.wd", sums, *operands))
        return shuffle(builder, halves[0], halves[1], [*range(LANES)])
    wide = ir.VectorType(cgutils.int32_t, LINE)
    terms = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even, odd = (shuffle(builder, terms, terms, [*range(first, LINE, 2)]) for first in (0, 1))
    return builder.add(even, odd)


@intrinsic
def add_pairs(_: Any, sums: Any, pair: Any, line: Any) -> Any:
    """Lane i is `sums[i] + pair[0] * line[2 * i] + pair[1] * line[2 * i + 1]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = repeat(builder, _load(builder, values[1], cgutils.int32_t))
        weights = _load_line(builder, values[2], line.dtype)
        products = _multiply_pairs(context, builder, builder.bitcast(pairs, _SHORTS), weights)
        # Without the fence, LLVM regroups a tile's sums and runs out of registers.
        bits = builder.bitcast(builder.add(values[0], products), _FLOATS)
        fenced = call_llvm(builder, f"llvm.arithmetic.fence.v{LANES}f32", _FLOATS, bits)
        return builder.bitcast(fenced, products.type)

    return INTEGERS(INTEGERS, pair, line), emit


@intrinsic
def widen_line(_: Any, target: Any, line: Any, multipliers: Any) -> Any:
    """Store a line of int8 as int16, with pair i multiplied by lane i."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        shorts = builder.bitcast(values[2], _SHORTS)
        twice = shuffle(builder, shorts, shorts, [lane & ~1 for lane in range(LINE)])
        widened = builder.mul(_load_line(builder, values[1], line.dtype), twice)
        builder.store(widened, builder.bitcast(values[0], _SHORTS.as_pointer()), align=1)

    return types.void(target, line, INTEGERS), emit
