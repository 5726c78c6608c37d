"""Rows of int16 times panels. The sums are exact, so the tiling never changes a result."""

from typing import NamedTuple

from inkstream.backends.cpu.compiler import inlined, kernel
from inkstream.backends.cpu.memory import Pointer, floats, int8s, int16s, prefetch, uint8s
from inkstream.backends.cpu.pairs import dot_pairs, widen_line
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

Tile = tuple[Vector, Vector, Vector, Vector]


class Upcoming(NamedTuple):
    """A panel to prefetch, by `pace` elements of each plane for every 16 inputs multiplied."""

    start: Pointer
    plane: int
    pace: int


@inlined
def empty_tile() -> Tile:
    return splat(0), splat(0), splat(0), splat(0)


@inlined
def add_to_tile(sums: Tile, x: Pointer, stride: int, lines: Pointer, plane: int) -> Tile:
    """Add the products of 16 inputs of four rows, which take one line of each plane."""
    first, second, third, fourth = sums
    for index in range(PLANES):
        pair, line = x + 2 * index, lines + index * plane
        first += dot_pairs(pair, line)
        second += dot_pairs(pair + stride, line)
        third += dot_pairs(pair + 2 * stride, line)
        fourth += dot_pairs(pair + 3 * stride, line)
    return first, second, third, fourth


@inlined
def add_to_row(sums: Vector, x: Pointer, lines: Pointer, plane: int) -> Vector:
    """The same for one row."""
    for index in range(PLANES):
        sums += dot_pairs(x + 2 * index, lines + index * plane)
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


@kernel
def _multiply_tiles(
    op: Record,
    state: Record,
    rows: int,
    output: int,
    panel: Pointer,
    plane: int,
    upcoming: Upcoming,
) -> None:
    columns, ahead = op.matrix.columns, upcoming.start
    for row in range(0, rows, TILE):
        x, sums = int16s(state.quantized) + row * columns, empty_tile()
        for line in range(columns // LANES):
            for index in range(PLANES):
                prefetch(ahead + index * upcoming.plane)
            ahead = ahead + upcoming.pace
            sums = add_to_tile(sums, x + line * LANES, columns, panel + line * LINE, plane)
        _write(op, state, row, output, sums[0])
        _write(op, state, row + 1, output, sums[1])
        _write(op, state, row + 2, output, sums[2])
        if row + 3 < rows:
            _write(op, state, row + 3, output, sums[3])


@inlined
def _upcoming(panel: Pointer, matrix: Record, tiled: int) -> Upcoming:
    """The panel after this one, at a pace that spreads it over all of this one's tiles."""
    plane = plane_size(matrix.outputs, matrix.columns)
    return Upcoming(panel_of(panel, matrix.columns, LANES), plane, -(-LINE * TILE // tiled))


@kernel
def _multiply_16_bits(op: Record, state: Record, rows: int, tiled: int, output: int) -> None:
    matrix, columns = op.matrix, op.matrix.columns
    panel = panel_of(int16s(matrix.weights), columns, output)
    plane = plane_size(matrix.outputs, columns)
    if tiled:
        _multiply_tiles(op, state, tiled, output, panel, plane, _upcoming(panel, matrix, tiled))
    for row in range(tiled, rows):
        x, sums = int16s(state.quantized) + row * columns, splat(0)
        for line in range(columns // LANES):
            sums = add_to_row(sums, x + line * LANES, panel + line * LINE, plane)
        _write(op, state, row, output, sums)


@inlined
def _multipliers(matrix: Record, output: int, line: int) -> Vector:
    first = multipliers_of(uint8s(matrix.multipliers), matrix.columns, output)
    return widen(load(first + line * LANES // GROUP * LANES))


@kernel
def _multiply_8_bits(
    op: Record, state: Record, rows: int, tiled: int, output: int, wide: Pointer
) -> None:
    matrix, columns = op.matrix, op.matrix.columns
    panel = panel_of(int8s(matrix.weights), columns, output)
    plane, lines = plane_size(matrix.outputs, columns), columns // LANES
    if tiled:  # widen the panel once for all of its tiles
        for line in range(lines):
            multipliers = _multipliers(matrix, output, line)
            for index in range(PLANES):
                source = panel + (index * plane + line * LINE)
                widen_line(wide + (index * lines + line) * LINE, source, multipliers)
        upcoming = _upcoming(panel, matrix, tiled)
        _multiply_tiles(op, state, tiled, output, wide, lines * LINE, upcoming)
    for row in range(tiled, rows):
        x, sums = int16s(state.quantized) + row * columns, splat(0)
        for line in range(lines):
            part = add_to_row(splat(0), x + line * LANES, panel + line * LINE, plane)
            sums += part * _multipliers(matrix, output, line)
        _write(op, state, row, output, sums)


@kernel
def multiply(op: Record, state: Record, rows: int, panel: int, scratch: int) -> None:
    """The quantized rows times one panel. One or two rows that fill no tile go by themselves."""
    tiled = rows if rows % TILE == TILE - 1 else rows - rows % TILE
    if op.matrix.multipliers:
        _multiply_8_bits(op, state, rows, tiled, panel * LANES, int16s(scratch))
    else:
        _multiply_16_bits(op, state, rows, tiled, panel * LANES)
