"""8-bit weights and activations, with a scale for each row and a multiplier for each group of 16.

A row is cut into 16 stripes, and a group takes one input from each, so that each lane of a vector
works on a group of its own. A group's dot product is summed in an int16, and norms are kept small
enough for that. The matrix's 16 outlier inputs leave their groups and stay 16 bits wide. x86
multiplies unsigned bytes by signed ones, so there weights have a zero point of 128, which each
group of activations has a compensation for. `simd/groups.py` orders the bytes of two planes.

    quantized row   outliers [16], and for every 16 groups a block:
                    two stripes' bytes [PLANES, 16], multipliers [16], compensations [16]
    panel           line 0 is the outliers, and each further line is two groups
    extras          the weights' multipliers, as bytes [lines - 1, 16 outputs, 2 groups]
"""

from collections.abc import Callable

import numpy as np

from inkstream.backends.cpu.formats.layout import (
    LINE,
    PLANES,
    SPACING,
    TILE,
    element_of,
    extras_of,
    panel_of,
    place_in_panel,
)
from inkstream.backends.cpu.formats.loops import Panel, Tile, Twins, line_loops, panel_loop
from inkstream.backends.cpu.formats.quantize import LARGEST_ELEMENT, LARGEST_NORM, Side, least_scale
from inkstream.backends.cpu.records import OUTLIERS, Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.groups import (
    ROWS_IN_REGISTERS,
    SIGNED_WEIGHTS,
    GroupSums,
    add_to_groups,
    arrange,
    arranged,
    finish_groups,
    start_groups,
)
from inkstream.backends.cpu.simd.pairs import (
    add_dot_halves,
    load_pairs,
    multiply_halves,
    repeat_pair,
)
from inkstream.backends.cpu.simd.pointers import Pointer, int32s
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
MULTIPLIERS, COMPENSATIONS, BLOCK = (SPACING * (PLANES + index) for index in range(3))

LARGEST_BYTE = 127
WEIGHT_NORM, ACTIVATION_NORM = 220.0, 145.0  # of a group: with 2 added, they multiply to under 2^15
LARGEST_MULTIPLIER = 181  # the product of two fits an int16
LARGEST_ROW_NORM = 0.96 * LARGEST_NORM  # rounding to bytes can add up to 3%
ZERO_POINT = 0 if SIGNED_WEIGHTS else 128


def sizes(inputs: int) -> dict[str, int]:
    groups = 2 * -(-inputs // (2 * STRIPES))
    return {
        "columns": OUTLIERS + groups * PLANES,
        "row_size": OUTLIERS + padded(groups) // LANES * BLOCK // TILE,
        "extra_bytes": groups,
        "work_size": OUTLIERS + padded(groups) + STRIPES * groups + LANES,
    }


@inlined
def _groups_of(row: Pointer, line: int) -> Pointer:
    """The first pair of the two groups that meet a panel's `line`, from 1 on."""
    return row + (SPACING + ((line - 1) >> 3) * BLOCK + ((line - 1) & 7) * 2)


@inlined
def _least_steps(values: Pointer, groups: int, side: Side) -> Vector:
    """The smallest quantization step that each of 16 groups can have."""
    squares = peaks = splat(0.0)
    for stripe in range(0, STRIPES, 2):
        low, high = load(values + stripe * groups), load(values + (stripe + 1) * groups)
        squares = multiply_add(low, low, multiply_add(high, high, squares))
        peaks = maximum(maximum(magnitude(low), magnitude(high)), peaks)
        if side == Side.ACTIVATIONS:  # or their products with two unsigned bytes could overflow
            peaks = maximum(magnitude(low + high), peaks)
    norm = WEIGHT_NORM if side == Side.WEIGHTS else ACTIVATION_NORM
    return maximum(square_root(squares) * (1 / norm), peaks * (1 / LARGEST_BYTE))


@inlined
def _write_block(values: Pointer, groups: int, units: Vector, side: Side, block: Pointer) -> None:
    zero = ZERO_POINT if side == Side.WEIGHTS else 0
    inverse, total = 1.0 / units, splat(0)
    for plane in range(PLANES):
        low = to_integers(rounded(load(values + 2 * plane * groups) * inverse))
        high = to_integers(rounded(load(values + (2 * plane + 1) * groups) * inverse))
        store(block + plane * SPACING, narrow(((low + zero) & 255) + ((high + zero) << 8)))
        total += low + high
    for plane in range(0, PLANES, 2):
        arrange(block + plane * SPACING, block + (plane + 1) * SPACING)
    store(block + COMPENSATIONS, narrow(total * -ZERO_POINT))


@kernel
def quantize_row(
    matrix: Record, row: Pointer, side: Side, target: Pointer, work: Pointer
) -> tuple[float, int]:
    width, groups = matrix.inputs, matrix.extra_bytes
    outliers, steps, values = work, work + OUTLIERS, work + (OUTLIERS + padded(groups))
    for start in range(0, STRIPES * groups + LANES, LANES):
        store(values + start, load_some(row + min(start, width), width - start, 0.0))
    for index in range(OUTLIERS):
        place = int32s(matrix.outliers)[index]
        outliers[index], values[place] = values[place], 0.0

    widest = splat(0.0)
    for first in range(0, groups, LANES):
        own = _least_steps(values + first, groups, side)
        store(steps + first, own)
        widest = maximum(where(lane_numbers() < groups - first, own, 0.0), widest)
    scale = least_scale(row, width, LARGEST_ROW_NORM, LARGEST_ELEMENT)
    if scale < lane_max(widest) / (LARGEST_MULTIPLIER - 0.5):
        scale = lane_max(widest) / (LARGEST_MULTIPLIER - 0.5)

    store(target, narrow(to_integers(rounded(load(outliers) * (1 / scale)))))
    for first in range(0, groups, LANES):
        block = _groups_of(target, 1 + first // 2)
        multipliers = maximum(ceiling(load(steps + first) * (1 / scale)), splat(1.0))
        store(block + MULTIPLIERS, narrow(to_integers(multipliers)))
        _write_block(values + first, groups, multipliers * scale, side, block)
    return scale, 0


@kernel
def pack_row(matrix: Record, output: int, row: Pointer) -> None:
    panel, plane = panel_of(matrix, output), matrix.plane
    place_in_panel(row, OUTLIERS, panel, plane, output)
    multipliers = extras_of(matrix, output) + output % LANES * 2
    for line in range(1, matrix.columns // LANES):
        source, target = _groups_of(row, line), element_of(panel, plane, output, line * LANES)
        for group in range(2):
            multipliers[(line - 1) * LINE + group] = source[MULTIPLIERS + group]
            for index in range(PLANES):
                target[index * plane + group] = source[index * SPACING + group]


@kernel
def unpack_row(matrix: Record, output: int, target: Pointer) -> None:
    panel, plane = panel_of(matrix, output), matrix.plane
    multipliers, groups = extras_of(matrix, output) + output % LANES * 2, matrix.extra_bytes
    for group in range(groups):
        pairs = element_of(panel, plane, output, (1 + group // 2) * LANES)
        multiplier = multipliers[group // 2 * LINE + group % 2]
        for stripe, place in enumerate(range(group, matrix.inputs, groups)):
            term, half = arranged(stripe // 2, group % 2)
            byte = pairs[term * plane + half] >> stripe % 2 * 8
            target[place] = np.int8(byte - ZERO_POINT) * multiplier
    for index in range(OUTLIERS):
        target[int32s(matrix.outliers)[index]] = element_of(panel, plane, output, index)[0]


@inlined
def _add_groups(sums: Vector, part: GroupSums, x: Pointer, multipliers: Vector) -> Vector:
    factors = multiply_halves(repeat_pair(x + MULTIPLIERS), multipliers)
    return add_dot_halves(sums, finish_groups(part), factors)


@inlined
def _compensations(x: Pointer) -> Tile:
    return (
        start_groups(x + COMPENSATIONS),
        start_groups(x + (COMPENSATIONS + LANES)),
        start_groups(x + (COMPENSATIONS + 2 * LANES)),
        start_groups(x + (COMPENSATIONS + 3 * LANES)),
    )


@inlined
def _add_scaled(sums: Tile, parts: Tile, x: Pointer, factors: Vector) -> Tile:
    return (
        _add_groups(sums[0], parts[0], x, factors),
        _add_groups(sums[1], parts[1], x + LANES, factors),
        _add_groups(sums[2], parts[2], x + 2 * LANES, factors),
        _add_groups(sums[3], parts[3], x + 3 * LANES, factors),
    )


def line_kernels(
    read_weights: Callable[[Pointer], Vector],
    read_multipliers: Callable[[Pointer], Vector],
    part: int = 0,
    parts: int = 1,
) -> tuple[Callable[..., Vector], Callable[..., Tile], Callable[..., Twins]]:
    """Kernels that add two groups to a row, a tile or twins.

    A narrower format has several `parts` of two groups in a line, and reads each as bytes.
    """

    @inlined
    def add_term(sums: GroupSums, x: Pointer, lines: Pointer, plane: int, index: int) -> GroupSums:
        weights = read_weights(lines + index * plane)
        return add_to_groups(sums, weights, repeat_pair(x + index * SPACING))

    add_to_row, add_to_tile, add_to_twins = line_loops(add_term, PLANES)

    @inlined
    def operands(row: Pointer, panel: Panel, line: int) -> tuple[Pointer, Pointer]:
        earlier = (line - 1) * parts
        return _groups_of(row, 1 + earlier) + 2 * part, panel.extras + (earlier + part) * LINE

    @inlined
    def for_row(sums: Vector, row: Pointer, panel: Panel, line: int) -> Vector:
        x, extras = operands(row, panel, line)
        own = start_groups(x + COMPENSATIONS)
        own = add_to_row(own, x, panel.weights + line * LINE, panel.plane)
        return _add_groups(sums, own, x, read_multipliers(extras))

    @inlined
    def for_tile(sums: Tile, rows: Pointer, panel: Panel, line: int) -> Tile:
        x, extras = operands(rows, panel, line)
        own = add_to_tile(_compensations(x), x, panel.weights + line * LINE, panel.plane)
        return _add_scaled(sums, own, x, read_multipliers(extras))

    @inlined
    def for_twins(sums: Twins, rows: Pointer, panel: Panel, line: int) -> Twins:
        x, extras = operands(rows, panel, line)
        left, right = add_to_twins((_compensations(x), _compensations(x)), x, panel, line)
        next_extras = extras + (panel.lines - 1) * parts * LINE
        return (
            _add_scaled(sums[0], left, x, read_multipliers(extras)),
            _add_scaled(sums[1], right, x, read_multipliers(next_extras)),
        )

    return for_row, for_tile, for_twins


multiply_panels = panel_loop(
    *line_kernels(load_pairs, load_pairs), outlier_line=True, rows_at_once=ROWS_IN_REGISTERS
)
