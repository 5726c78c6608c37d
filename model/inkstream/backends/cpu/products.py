"""Rows of int16 times panels. The sums are exact, so the tiling never changes a result."""

from typing import NamedTuple

from inkstream.backends.cpu.compiler import inlined, kernel
from inkstream.backends.cpu.memory import Pointer, floats, int8s, int16s, prefetch, uint8s
from inkstream.backends.cpu.pairs import add_pairs, widen_line
from inkstream.backends.cpu.panels import (
    GROUP,
    LINE,
    PLANES,
    multipliers_of,
    panel_of,
    plane_size,
)
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.vectors import (
    LANES,
    Vector,
    load,
    splat,
    store,
    to_floats,
    widen,
)

TILE = 4
"""Rows that are multiplied at once, with their sums in registers."""
ROWS_WORTH_WIDENING = 15
"""From this many rows on, an 8-bit panel is widened once rather than for each tile."""

Tile = tuple[Vector, Vector, Vector, Vector]


class Panel(NamedTuple):
    weights: Pointer
    plane: int


@inlined
def empty_tile() -> Tile:
    return splat(0), splat(0), splat(0), splat(0)


@inlined
def add_to_tile(sums: Tile, x: Pointer, stride: int, lines: Pointer, plane: int) -> Tile:
    """Add the products of 16 inputs of four rows, which take one line of each plane."""
    first, second, third, fourth = sums
    for index in range(PLANES):
        pair, line = x + 2 * index, lines + index * plane
        first = add_pairs(first, pair, line)
        second = add_pairs(second, pair + stride, line)
        third = add_pairs(third, pair + 2 * stride, line)
        fourth = add_pairs(fourth, pair + 3 * stride, line)
    return first, second, third, fourth


@inlined
def add_to_row(sums: Vector, x: Pointer, lines: Pointer, plane: int) -> Vector:
    """The same for one row."""
    for index in range(PLANES):
        sums = add_pairs(sums, x + 2 * index, lines + index * plane)
    return sums


@inlined
def _write(op: Record, state: Record, row: int, output: int, sums: Vector) -> None:
    target = floats(op.target) + (row * op.target_stride + output)
    result = to_floats(sums) * load(floats(op.matrix.scales) + output)
    result = result * floats(state.quantized_scales)[row]
    if op.bias:
        result += load(floats(op.bias) + output)
    if op.accumulate:
        result += load(target)
    store(target, result)


@inlined
def _group_factors(multipliers: Pointer, line: int) -> Vector:
    return widen(load(multipliers + line * LANES // GROUP * LANES))


@inlined
def _add_line_to_tile(
    sums: Tile, x: Pointer, stride: int, panel: Panel, multipliers: Pointer, line: int
) -> Tile:
    inputs, weights = x + line * LANES, panel.weights + line * LINE
    if multipliers is None:
        return add_to_tile(sums, inputs, stride, weights, panel.plane)
    parts = add_to_tile(empty_tile(), inputs, stride, weights, panel.plane)
    factors = _group_factors(multipliers, line)
    return (
        sums[0] + parts[0] * factors,
        sums[1] + parts[1] * factors,
        sums[2] + parts[2] * factors,
        sums[3] + parts[3] * factors,
    )


@inlined
def _line_of_row(x: Pointer, panel: Panel, multipliers: Pointer, line: int) -> Vector:
    part = add_to_row(splat(0), x + line * LANES, panel.weights + line * LINE, panel.plane)
    return part if multipliers is None else part * _group_factors(multipliers, line)


@kernel
def _multiply_panel(
    op: Record,
    state: Record,
    rows: int,
    output: int,
    panel: Panel,
    multipliers: Pointer,
    upcoming: Panel,
) -> None:
    """Tiles first, over which `upcoming` is prefetched; then the one or two rows that are left.

    `multipliers` is None for a 16-bit panel, and each case is compiled by itself.
    """
    columns, lines = op.matrix.columns, op.matrix.columns // LANES
    tiled = (rows + 1) // TILE * TILE
    x, ahead, pace = int16s(state.quantized), upcoming.weights, -(-LINE * TILE // max(tiled, 1))
    for row in range(0, tiled, TILE):
        sums = empty_tile()
        for line in range(lines):
            for index in range(PLANES):
                prefetch(ahead + index * upcoming.plane)
            ahead = ahead + pace
            sums = _add_line_to_tile(sums, x + row * columns, columns, panel, multipliers, line)
        _write(op, state, row, output, sums[0])
        _write(op, state, row + 1, output, sums[1])
        _write(op, state, row + 2, output, sums[2])
        if row + 3 < rows:
            _write(op, state, row + 3, output, sums[3])
    if tiled < rows:
        first = second = splat(0)
        for line in range(lines):
            first += _line_of_row(x + tiled * columns, panel, multipliers, line)
            if tiled + 1 < rows:
                second += _line_of_row(x + (tiled + 1) * columns, panel, multipliers, line)
        _write(op, state, tiled, output, first)
        if tiled + 1 < rows:
            _write(op, state, tiled + 1, output, second)


@kernel
def _widen_panel(panel: Panel, multipliers: Pointer, lines: int, target: Pointer) -> Panel:
    for line in range(lines):
        factors = _group_factors(multipliers, line)
        for index in range(PLANES):
            source = panel.weights + (index * panel.plane + line * LINE)
            widen_line(target + (index * lines + line) * LINE, source, factors)
    return Panel(target, lines * LINE)


@inlined
def _panel(weights: Pointer, matrix: Record, output: int) -> Panel:
    plane = plane_size(matrix.outputs, matrix.columns)
    return Panel(panel_of(weights, matrix.columns, output), plane)


@kernel
def multiply(op: Record, state: Record, rows: int, output: int, scratch: int) -> None:
    """The quantized rows times the panel that begins with `output`."""
    matrix = op.matrix
    if not matrix.multipliers:
        panel = _panel(int16s(matrix.weights), matrix, output)
        upcoming = _panel(int16s(matrix.weights), matrix, output + LANES)
        _multiply_panel(op, state, rows, output, panel, None, upcoming)
        return
    coarse = _panel(int8s(matrix.weights), matrix, output)
    next_coarse = _panel(int8s(matrix.weights), matrix, output + LANES)
    multipliers = multipliers_of(uint8s(matrix.multipliers), matrix.columns, output)
    if rows < ROWS_WORTH_WIDENING:
        _multiply_panel(op, state, rows, output, coarse, multipliers, next_coarse)
    else:
        wide = _widen_panel(coarse, multipliers, matrix.columns // LANES, int16s(scratch))
        _multiply_panel(op, state, rows, output, wide, None, next_coarse)
