"""16-bit weights and activations, with one scale for each row. A column is an input.

Where the processor cannot multiply and add in one instruction, products use Winograd's inner
product, (x + w')(x' + w) = xw + x'w' + xx' + ww'. It trades half of the multiplications for
additions, which more of a core's units can do. The sums of xx' and of ww' are Winograd's
corrections: each depends on one row alone, and is subtracted at the end.
"""

from inkstream.backends.cpu.formats.layout import (
    LINE,
    SPACING,
    TILE,
    element_of,
    panel_of,
    place_in_panel,
)
from inkstream.backends.cpu.formats.loops import (
    Panel,
    Tile,
    Twins,
    add_to_row,
    add_to_tile,
    add_to_twins,
    line_loops,
    panel_loop,
)
from inkstream.backends.cpu.formats.quantize import LARGEST_ELEMENT, LARGEST_NORM, Side, quantize
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.instruction_sets.choice import HOST
from inkstream.backends.cpu.simd.pairs import (
    add_dot_halves,
    add_halves,
    dot_halves,
    load_pairs,
    repeat_pair,
)
from inkstream.backends.cpu.simd.pointers import Pointer
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    Vector,
    lane_numbers,
    lane_sum,
    padded,
    splat,
    where,
)

WINOGRAD = HOST.add_dot_halves is None
LARGEST_WEIGHT = 8000.0  # an activation gets the rest of an int16, since the two are added
PARTNER = LANES // 2
"""Each of the first 8 of 16 inputs is an x above, and the one this far on is its x'."""


def sizes(inputs: int) -> dict[str, int]:
    return {"columns": padded(inputs), "row_size": padded(inputs)}


@kernel
def quantize_row(
    matrix: Record, row: Pointer, side: Side, target: Pointer, work: Pointer
) -> tuple[float, int]:
    largest = LARGEST_WEIGHT if side == Side.WEIGHTS else LARGEST_ELEMENT - LARGEST_WEIGHT
    scale, sums = quantize(row, matrix.inputs, target, LARGEST_NORM, largest), splat(0)
    if WINOGRAD:
        for start in range(0, matrix.columns * TILE, SPACING):
            sums += dot_halves(load_pairs(target + start), load_pairs(target + (start + PARTNER)))
    return scale, int(lane_sum(where(lane_numbers() < PARTNER // 2, sums, 0)))


@kernel
def pack_row(matrix: Record, output: int, row: Pointer) -> None:
    place_in_panel(row, matrix.columns, panel_of(matrix, output), matrix.plane, output)


@kernel
def unpack_row(matrix: Record, output: int, target: Pointer) -> None:
    for column in range(matrix.inputs):
        target[column] = element_of(panel_of(matrix, output), matrix.plane, output, column)[0]


@inlined
def _add_term(sums: Vector, x: Pointer, lines: Pointer, plane: int, index: int) -> Vector:
    other = index + PARTNER // 2
    left = add_halves(repeat_pair(x + 2 * index), load_pairs(lines + other * plane))
    right = add_halves(repeat_pair(x + 2 * other), load_pairs(lines + index * plane))
    return add_dot_halves(sums, left, right)


sum_row_line, sum_tile_line, sum_twins_line = (
    line_loops(_add_term, PARTNER // 2) if WINOGRAD else (add_to_row, add_to_tile, add_to_twins)
)


@inlined
def _add_line_to_row(sums: Vector, x: Pointer, panel: Panel, line: int) -> Vector:
    return sum_row_line(sums, x + line * SPACING, panel.weights + line * LINE, panel.plane)


@inlined
def _add_line_to_tile(sums: Tile, x: Pointer, panel: Panel, line: int) -> Tile:
    return sum_tile_line(sums, x + line * SPACING, panel.weights + line * LINE, panel.plane)


@inlined
def _add_line_to_twins(sums: Twins, x: Pointer, panel: Panel, line: int) -> Twins:
    return sum_twins_line(sums, x + line * SPACING, panel, line)


multiply_panels = panel_loop(
    _add_line_to_row, _add_line_to_tile, _add_line_to_twins, outlier_line=False
)
