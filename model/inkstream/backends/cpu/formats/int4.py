"""4-bit weights, which become those of `int8` as they are read. Activations are `int8`'s own.

A weight is one of 16 levels, times its group's multiplier. The levels lie closer together near 0,
as weights do, and reach further below 0 than above: a multiplier has a sign, which turns the long
side towards the group's largest weight. `rounding` chooses each weight's level.

    panel           line 0 is the outliers. Each further line is two of `int8`'s: one in the low
                    nibbles, and the next in the high ones
    extras          the multipliers as in `int8`, plus 128
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from inkstream.backends.cpu.formats import int8
from inkstream.backends.cpu.formats.int8 import STRIPES, ZERO_POINT, line_kernels
from inkstream.backends.cpu.formats.layout import LINE, element_of, extras_of, panel_of
from inkstream.backends.cpu.formats.loops import panel_loop
from inkstream.backends.cpu.records import OUTLIERS, Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.groups import ROWS_IN_REGISTERS, arranged
from inkstream.backends.cpu.simd.pairs import add_halves, load_pairs, look_up_bytes
from inkstream.backends.cpu.simd.pointers import Pointer, int32s
from inkstream.backends.cpu.simd.vectors import LANES, Vector, lane_numbers, splat, where

LEVELS = (-54, -45, -35, -27, -20, -14, -9, -4, 0, 5, 10, 15, 21, 28, 35, 44)
"""Fitted by Lloyd's algorithm to groups of 16 from a t-distribution, with 10 degrees of freedom."""
assert -LEVELS[0] * STRIPES**0.5 <= int8.WEIGHT_NORM
LARGEST_MULTIPLIER, MULTIPLIER_ZERO = 127, 128
GROUPS_PER_LINE = 4
LOW_NIBBLES = 0x0F0F0F0F
_TABLE = tuple(np.add(LEVELS, ZERO_POINT).astype(np.uint8).view(np.int32).tolist())

quantize_row = int8.quantize_row


def sizes(inputs: int) -> dict[str, int]:
    lines = -(-inputs // (GROUPS_PER_LINE * STRIPES))
    return int8.sizes(lines * GROUPS_PER_LINE * STRIPES) | {"columns": OUTLIERS + lines * LANES}


@inlined
def _place_of(matrix: Record, output: int, group: int, stripe: int) -> tuple[Pointer, int]:
    """The int16 that holds a weight, and how far up in it the weight lies."""
    term, half = arranged(stripe // 2, group % 2)
    column = (1 + group // GROUPS_PER_LINE) * LANES + 2 * term + half
    shift = stripe % 2 * 8 + group // 2 % 2 * 4
    return element_of(panel_of(matrix, output), matrix.plane, output, column), shift


@inlined
def _multiplier_of(matrix: Record, output: int, group: int) -> Pointer:
    return extras_of(matrix, output) + (group // 2 * LINE + output % LANES * 2 + group % 2)


@kernel
def pack_panel(matrix: Record, first: int, codes: Pointer, multipliers: Pointer) -> None:
    """Fill the empty panel of the outputs from `first` on.

    `codes` [columns, 16 outputs] has the outliers' weights, and then indices of levels, a group at
    a time. `multipliers` is [groups, 16 outputs].
    """
    for column in range(OUTLIERS):
        target = element_of(panel_of(matrix, first), matrix.plane, first, column)
        for lane in range(LANES):
            target[2 * lane] = codes[column * LANES + lane]
    for group in range(matrix.extra_bytes):
        extras = _multiplier_of(matrix, first, group)
        for lane in range(LANES):
            extras[2 * lane] = multipliers[group * LANES + lane] + MULTIPLIER_ZERO
        for stripe in range(STRIPES):
            target, shift = _place_of(matrix, first, group, stripe)
            own = codes + (OUTLIERS + group * STRIPES + stripe) * LANES
            for lane in range(LANES):
                target[2 * lane] |= own[lane] << shift


@kernel
def unpack_row(matrix: Record, output: int, target: Pointer) -> None:
    groups = matrix.extra_bytes
    for group in range(groups):
        multiplier = _multiplier_of(matrix, output, group)[0] - MULTIPLIER_ZERO
        for stripe, place in enumerate(range(group, matrix.inputs, groups)):
            source, shift = _place_of(matrix, output, group, stripe)
            target[place] = LEVELS[source[0] >> shift & 15] * multiplier
    for index in range(OUTLIERS):
        weight = element_of(panel_of(matrix, output), matrix.plane, output, index)[0]
        target[int32s(matrix.outliers)[index]] = weight


@inlined
def to_bytes(nibbles: Vector) -> Vector:
    """The level of each byte's low nibble, as `int8` stores a weight."""
    word = lane_numbers() & 3
    table = splat(_TABLE[0])  # the compiler makes a constant of it
    for index in range(1, 4):
        table = where(word >= index, _TABLE[index], table)
    return look_up_bytes(table, nibbles & LOW_NIBBLES)


@inlined
def _low_weights(line: Pointer) -> Vector:
    return to_bytes(load_pairs(line))


@inlined
def _high_weights(line: Pointer) -> Vector:
    return to_bytes(load_pairs(line) >> 4)


@inlined
def _multipliers(extras: Pointer) -> Vector:
    return add_halves(load_pairs(extras), splat((-MULTIPLIER_ZERO & 0xFFFF) * 0x10001))


def _both(low: Callable[..., Any], high: Callable[..., Any]) -> Callable[..., Any]:
    return inlined(lambda sums, x, panel, line: high(low(sums, x, panel, line), x, panel, line))


_for_row, _for_tile, _for_twins = map(
    _both,
    line_kernels(_low_weights, _multipliers, part=0, parts=2),
    line_kernels(_high_weights, _multipliers, part=1, parts=2),
)
multiply_panels = panel_loop(
    _for_row,
    _for_tile,
    _for_twins,
    outlier_line=True,
    rows_at_once=ROWS_IN_REGISTERS,
    prefetched_extras=GROUPS_PER_LINE * LANES,
)
