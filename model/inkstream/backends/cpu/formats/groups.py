"""Precision 8: weights and activations as bytes, times a whole number for each group of 16.

A row is read as 16 stripes, end to end, and a group is one place in all of them, so that each lane
of a vector works on a group of its own. The dot product of a group of weights with a group of
activations is summed in an int16, and their norms are kept small enough for that.

Sixteen fine inputs are taken out of their groups, and stay 16 bits wide: after a norm, those that
it makes largest. A quantized row is the fine inputs, and then a block of int16 for every 16 groups:

    two stripes' bytes [PLANES, 16 groups]    multipliers [16]    corrections [16]

A weight is stored with 128 added, and an activation group's correction takes that out of its sum.
In a panel, the fine inputs are line 0, and each further line is two groups. Their multipliers lie
apart, as bytes [panels, lines, 16 outputs, 2 groups].
"""

from inkstream.backends.cpu.formats.panels import (
    LINE,
    PLANES,
    SPACING,
    TILE,
    element_of,
    panel_of,
    place_in_panel,
)
from inkstream.backends.cpu.formats.quantize import LARGEST_ELEMENT, LARGEST_NORM, Side, least_scale
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel, shared
from inkstream.backends.cpu.simd.pointers import Pointer, int32s, uint8s
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    Vector,
    ceiling,
    lane_max,
    lane_numbers,
    load,
    load_some,
    magnitude,
    maximum,
    multiply_add,
    narrow,
    padded,
    rounded,
    splat,
    square_root,
    store,
    to_integers,
    where,
)

STRIPES = 2 * PLANES
FINE_INPUTS = LANES
MULTIPLIERS, CORRECTIONS, BLOCK = (SPACING * (PLANES + index) for index in range(3))

LARGEST_BYTE = 127
LARGEST_MULTIPLIER = 181  # the product of two fits an int16
LARGEST_ROW_NORM = 0.96 * LARGEST_NORM  # rounding to bytes can add up to 3%
UNSIGNED_ZERO = 128


@shared
def groups_in(inputs: int) -> int:
    return 2 * -(-inputs // (2 * STRIPES))


def columns_for(inputs: int) -> int:
    return FINE_INPUTS + groups_in(inputs) * PLANES


def work_size(inputs: int) -> int:
    """How many floats `quantize_groups` works in."""
    return FINE_INPUTS + padded(groups_in(inputs)) + STRIPES * groups_in(inputs) + LANES


def row_size(inputs: int) -> int:
    return FINE_INPUTS + padded(groups_in(inputs)) // LANES * BLOCK // TILE


@inlined
def line_of(row: Pointer, line: int) -> Pointer:
    """The first pair of the two groups that meet a panel's `line`, from 1 on."""
    return row + (SPACING + ((line - 1) >> 3) * BLOCK + ((line - 1) & 7) * 2)


@inlined
def multipliers_of(matrix: Record, output: int) -> Pointer:
    """An output's first two multipliers. The next are a line further on."""
    panel = output // LANES * groups_in(matrix.inputs) * LANES
    return uint8s(matrix.multipliers) + (panel + output % LANES * 2)


@inlined
def _least_steps(values: Pointer, groups: int, side: Side) -> Vector:
    """For each of 16 groups, the least that a byte's unit can be worth."""
    squares = peaks = splat(0.0)
    for stripe in range(0, STRIPES, 2):
        low, high = load(values + stripe * groups), load(values + (stripe + 1) * groups)
        squares = multiply_add(low, low, multiply_add(high, high, squares))
        peaks = maximum(maximum(magnitude(low), magnitude(high)), peaks)
        if not side.unsigned:  # or their products with two unsigned bytes could overflow
            peaks = maximum(magnitude(low + high), peaks)
    return maximum(square_root(squares) * (1 / side.group_norm), peaks * (1 / LARGEST_BYTE))


@inlined
def _write_block(values: Pointer, groups: int, units: Vector, side: Side, block: Pointer) -> None:
    zero = UNSIGNED_ZERO if side.unsigned else 0
    inverse, total = 1.0 / units, splat(0)
    for plane in range(PLANES):
        low = to_integers(rounded(load(values + 2 * plane * groups) * inverse))
        high = to_integers(rounded(load(values + (2 * plane + 1) * groups) * inverse))
        store(block + plane * SPACING, narrow(((low + zero) & 255) + ((high + zero) << 8)))
        total += low + high
    store(block + CORRECTIONS, narrow(total * -UNSIGNED_ZERO))


@kernel
def quantize_groups(
    matrix: Record, row: Pointer, side: Side, target: Pointer, work: Pointer
) -> float:
    """Write a row as this module describes it, and return its scale."""
    width, groups = matrix.inputs, groups_in(matrix.inputs)
    fine, steps, values = work, work + FINE_INPUTS, work + (FINE_INPUTS + padded(groups))
    for start in range(0, STRIPES * groups + LANES, LANES):
        store(values + start, load_some(row + min(start, width), width - start, 0.0))
    for index in range(FINE_INPUTS):
        place = int32s(matrix.fine_inputs)[index]
        fine[index], values[place] = values[place], 0.0

    widest = splat(0.0)
    for first in range(0, groups, LANES):
        own = _least_steps(values + first, groups, side)
        store(steps + first, own)
        widest = maximum(where(lane_numbers() < groups - first, own, 0.0), widest)
    scale = least_scale(row, width, LARGEST_ROW_NORM, LARGEST_ELEMENT)
    if scale < lane_max(widest) / (LARGEST_MULTIPLIER - 0.5):
        scale = lane_max(widest) / (LARGEST_MULTIPLIER - 0.5)

    store(target, narrow(to_integers(rounded(load(fine) * (1 / scale)))))
    for first in range(0, groups, LANES):
        block = line_of(target, 1 + first // 2)
        multipliers = maximum(ceiling(load(steps + first) * (1 / scale)), splat(1.0))
        store(block + MULTIPLIERS, narrow(to_integers(multipliers)))
        _write_block(values + first, groups, multipliers * scale, side, block)
    return scale


@kernel
def place_groups(matrix: Record, output: int, row: Pointer) -> None:
    panel, plane = panel_of(matrix, output), matrix.plane
    place_in_panel(row, FINE_INPUTS, panel, plane, output)
    multipliers = multipliers_of(matrix, output)
    for line in range(1, matrix.columns // LANES):
        source, target = line_of(row, line), element_of(panel, plane, output, line * LANES)
        for group in range(2):
            multipliers[(line - 1) * LINE + group] = source[MULTIPLIERS + group]
            for index in range(PLANES):
                target[index * plane + group] = source[index * SPACING + group]


@kernel
def read_groups(matrix: Record, output: int, target: Pointer) -> None:
    """An output's weights, which still lack their scale."""
    panel, plane = panel_of(matrix, output), matrix.plane
    multipliers, groups = multipliers_of(matrix, output), groups_in(matrix.inputs)
    for group in range(groups):
        pairs = element_of(panel, plane, output, (1 + group // 2) * LANES + group % 2)
        multiplier = multipliers[group // 2 * LINE + group % 2]
        for stripe, place in enumerate(range(group, matrix.inputs, groups)):
            byte = pairs[stripe // 2 * plane] >> stripe % 2 * 8 & 255
            target[place] = (byte - UNSIGNED_ZERO) * multiplier
    for index in range(FINE_INPUTS):
        target[int32s(matrix.fine_inputs)[index]] = element_of(panel, plane, output, index)[0]
