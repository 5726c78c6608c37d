"""Matrix products in 16-bit integers, which run at twice the rate of float32 and are exact.

Each row of weights and of activations has one scale, set so that the Euclidean norms of any two
such rows multiply to less than 2^31. By Cauchy-Schwarz, their dot product then fits an int32.

A panel is the weights of 16 outputs. One cache line holds two neighbouring inputs of each, which is
what a single multiply-and-add instruction takes. A panel's lines are dealt out over a few planes
that lie far apart, because several long streams draw more from memory than one does:

    [PLANES, panels, inputs / (2 x PLANES), 16 outputs, 2 inputs]
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from inkstream.backends.cpu.compiler import entry_point, inlined, intrinsic, kernel
from inkstream.backends.cpu.memory import (
    Pointer,
    call_llvm,
    floats,
    int16s,
    prefetch,
)
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.vectors import (
    INTEGERS,
    LANES,
    Vector,
    lane_max,
    lane_sum,
    load,
    load_some,
    magnitude,
    maximum,
    multiply_add,
    narrow,
    padded,
    repeat,
    rounded,
    shuffle,
    splat,
    store,
    to_floats,
    to_integers,
)

LARGEST_ELEMENT = 32767.0
LARGEST_NORM = 46300.0  # just under the square root of 2^31
TILE = 4
"""Rows that are multiplied at once, with their sums in registers."""
PLANES = 8
LINE = 2 * LANES


@register_jitable  # type: ignore[untyped-decorator]
def plane_size(outputs: int, inputs: int) -> int:
    """In elements. The extra lines keep the planes in different cache sets."""
    return int(padded(outputs) * padded(inputs)) // PLANES + 9 * LINE


@intrinsic
def _dot_pairs(_: Any, pair: Any, weights: Any) -> Any:
    """Lane i is `pair[0] * weights[2 * i] + pair[1] * weights[2 * i + 1]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
        both = builder.load(builder.bitcast(values[0], cgutils.int32_t.as_pointer()), align=2)
        left = builder.bitcast(repeat(builder, both), shorts)
        right = builder.load(builder.bitcast(values[1], shorts.as_pointer()), align=2)
        features = context.codegen().magic_tuple()[2].split(",")
        if "+avx512bw" in features:
            sums = ir.VectorType(cgutils.int32_t, LANES)
            return call_llvm(builder, "llvm.x86.avx512.pmaddw.d.512", sums, left, right)
        if "+avx2" in features:
            sums = ir.VectorType(cgutils.int32_t, LANES // 2)
            low, high = (
                call_llvm(
                    builder,
                    "llvm.x86.avx2.pmadd.wd",
                    sums,
                    *(shuffle(builder, side, side, [*half]) for side in (left, right)),
                )
                for half in (range(LANES), range(LANES, 2 * LANES))
            )
            return shuffle(builder, low, high, [*range(LANES)])
        wide = ir.VectorType(cgutils.int32_t, 2 * LANES)
        terms = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        even, odd = (shuffle(builder, terms, terms, [*range(i, 2 * LANES, 2)]) for i in (0, 1))
        return builder.add(even, odd)

    return INTEGERS(pair, types.CPointer(types.int16)), emit


@inlined
def tile_product(
    x: Pointer, inputs: int, panel: Pointer, plane: int, ahead: Pointer, pace: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Four rows times a panel. Each plane is prefetched from `ahead` on, by `pace` per line."""
    first = second = third = fourth = splat(0)
    for line in range(inputs // (2 * PLANES)):
        for index in range(PLANES):
            pair, weights = x + 2 * (line * PLANES + index), panel + (index * plane + line * LINE)
            prefetch(ahead + (index * plane + line * pace))
            first += _dot_pairs(pair, weights)
            second += _dot_pairs(pair + inputs, weights)
            third += _dot_pairs(pair + 2 * inputs, weights)
            fourth += _dot_pairs(pair + 3 * inputs, weights)
    return first, second, third, fourth


@inlined
def row_product(x: Pointer, inputs: int, panel: Pointer, plane: int) -> Vector:
    sums = splat(0)
    for line in range(inputs // (2 * PLANES)):
        for index in range(PLANES):
            pair, weights = x + 2 * (line * PLANES + index), panel + (index * plane + line * LINE)
            sums += _dot_pairs(pair, weights)
    return sums


@inlined
def panel_of(weights: Pointer, inputs: int, output: int) -> Pointer:
    return weights + output // LANES * (inputs * LANES // PLANES)


@inlined
def pair_of(panel: Pointer, plane: int, output: int, pair: int) -> Pointer:
    """Where a panel keeps an output's weights for inputs `2 * pair` and `2 * pair + 1`."""
    return panel + (pair % PLANES * plane + pair // PLANES * LINE + output % LANES * 2)


@kernel
def quantize(row: Pointer, width: int, target: Pointer, largest_norm: float) -> float:
    """Write a row as integers, padded with zeros, and return their scale."""
    squares = peaks = splat(0.0)
    for start in range(0, width, LANES):
        values = load_some(row + start, width - start, 0.0)
        squares = multiply_add(values, values, squares)
        peaks = maximum(magnitude(values), peaks)
    room = largest_norm - 0.5 * math.sqrt(width)  # rounding moves each element by half at most
    scale = math.sqrt(lane_sum(squares)) / room + 1e-30
    if scale < lane_max(peaks) / LARGEST_ELEMENT:  # false for NaN, which the scale carries on
        scale = lane_max(peaks) / LARGEST_ELEMENT
    for start in range(0, width, LANES):
        values = load_some(row + start, width - start, 0.0)
        store(target + start, narrow(to_integers(rounded(values * (1 / scale)))))
    return scale


@inlined
def place_in_panel(row: Pointer, inputs: int, panel: Pointer, plane: int, output: int) -> None:
    for pair in range(inputs // 2):
        place = pair_of(panel, plane, output, pair)
        place[0], place[1] = row[2 * pair], row[2 * pair + 1]


@entry_point
def pack_rows(
    source: int,
    first: int,
    count: int,
    inputs: int,
    weights: int,
    plane: int,
    scales: int,
    row: int,
) -> None:
    """Pack outputs from `first` on. `inputs` is a multiple of 16, and `row` is room for as many."""
    for output in range(first, first + count):
        values = floats(source) + (output - first) * inputs
        floats(scales)[output] = quantize(values, inputs, int16s(row), LARGEST_NORM)
        place_in_panel(
            int16s(row), inputs, panel_of(int16s(weights), inputs, output), plane, output
        )


@inlined
def _write(op: Record, state: Record, row: int, column: int, sums: Vector) -> None:
    target = floats(op.target) + (row * op.target_stride + column)
    result = to_floats(sums) * load(floats(op.weight_scales) + column)
    result = result * floats(state.quantized_scales)[row]
    if op.bias:
        result += load(floats(op.bias) + column)
    if op.accumulate:
        result += load(target)
    store(target, result)


@kernel
def multiply(op: Record, state: Record, rows: int, first_panel: int, last_panel: int) -> None:
    """The quantized rows times some panels. Each panel is fetched while the one before is used."""
    inputs, plane = padded(op.inputs), plane_size(op.outputs, op.inputs)
    x, tiled = int16s(state.quantized), (rows + 1) // TILE * TILE
    pace = -(-LINE * TILE // max(tiled, 1))
    for column in range(first_panel * LANES, last_panel * LANES, LANES):
        panel = panel_of(int16s(op.weights), inputs, column)
        ahead = panel_of(int16s(op.weights), inputs, column + LANES)
        for row in range(0, tiled, TILE):
            sums = tile_product(x + row * inputs, inputs, panel, plane, ahead, pace)
            ahead = ahead + pace * inputs // (2 * PLANES)
            _write(op, state, row, column, sums[0])
            _write(op, state, row + 1, column, sums[1])
            _write(op, state, row + 2, column, sums[2])
            if row + 3 < rows:
                _write(op, state, row + 3, column, sums[3])
        for row in range(tiled, rows):
            _write(op, state, row, column, row_product(x + row * inputs, inputs, panel, plane))
