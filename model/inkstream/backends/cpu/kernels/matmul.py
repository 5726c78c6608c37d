"""Quantized rows times panels. The sums are exact, so the tiling never changes a result.

At 16 bits, `multipliers` is None. numba compiles each case by itself, so testing it costs nothing.
"""

from typing import NamedTuple

from inkstream.backends.cpu.formats.groups import CORRECTIONS, MULTIPLIERS, line_of, multipliers_of
from inkstream.backends.cpu.formats.panels import LINE, PLANES, SPACING, TILE, panel_of
from inkstream.backends.cpu.formats.tiles import (
    Tile,
    add_bytes_to_row,
    add_bytes_to_tile,
    add_crossed_to_row,
    add_crossed_to_tile,
    add_to_row,
    add_to_tile,
    empty_tile,
)
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.pairs import dot_halves, load_pairs, multiply_halves, repeat_pair
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int16s, int32s, prefetch
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    Vector,
    load,
    multiply_add,
    splat,
    store,
    to_floats,
)

LEAD = 4
"""The fewest lines by which prefetching stays ahead. Many more slow a single tile down."""


class Panel(NamedTuple):
    weights: Pointer
    plane: int
    lines: int
    row_size: int


@inlined
def _scaled(group_sums: Vector, x: Pointer, multipliers: Vector) -> Vector:
    return dot_halves(group_sums, multiply_halves(repeat_pair(x + MULTIPLIERS), multipliers))


@inlined
def _add_line_to_tile(
    sums: Tile, x: Pointer, panel: Panel, multipliers: Pointer, line: int
) -> Tile:
    weights = panel.weights + line * LINE
    if multipliers is None:
        return add_crossed_to_tile(sums, x + line * SPACING, weights, panel.plane)
    x, factors = line_of(x, line), load_pairs(multipliers + (line - 1) * LINE)
    parts = (
        repeat_pair(x + CORRECTIONS),
        repeat_pair(x + (CORRECTIONS + LANES)),
        repeat_pair(x + (CORRECTIONS + 2 * LANES)),
        repeat_pair(x + (CORRECTIONS + 3 * LANES)),
    )
    parts = add_bytes_to_tile(parts, x, weights, panel.plane)
    return (
        sums[0] + _scaled(parts[0], x, factors),
        sums[1] + _scaled(parts[1], x + LANES, factors),
        sums[2] + _scaled(parts[2], x + 2 * LANES, factors),
        sums[3] + _scaled(parts[3], x + 3 * LANES, factors),
    )


@inlined
def _add_line_to_row(
    sums: Vector, x: Pointer, panel: Panel, multipliers: Pointer, line: int
) -> Vector:
    weights = panel.weights + line * LINE
    if multipliers is None:
        return add_crossed_to_row(sums, x + line * SPACING, weights, panel.plane)
    x, factors = line_of(x, line), load_pairs(multipliers + (line - 1) * LINE)
    part = add_bytes_to_row(repeat_pair(x + CORRECTIONS), x, weights, panel.plane)
    return sums + _scaled(part, x, factors)


@inlined
def _sum_tile(
    x: Pointer, panel: Panel, multipliers: Pointer, ahead: Pointer, planes: int, pace: int
) -> Tile:
    """Meanwhile, prefetch so many `planes` from `ahead` on, `pace` further for each line."""
    sums = empty_tile()
    if multipliers is not None:
        sums = add_to_tile(sums, x, panel.weights, panel.plane)
    for line in range(0 if multipliers is None else 1, panel.lines):
        for index in range(planes):
            prefetch(ahead + index * panel.plane)
        ahead = ahead + pace
        sums = _add_line_to_tile(sums, x, panel, multipliers, line)
    return sums


@inlined
def _store_tile(target: Pointer, sums: Tile) -> None:
    for row in range(TILE):
        store(target + row * LANES, sums[row])


@kernel
def _sum_few_tiles(
    x: Pointer, tiles: int, panel: Panel, multipliers: Pointer, sums: Pointer
) -> None:
    """Memory is the bound, so all planes are kept streaming."""
    pace = -(-LINE // tiles)
    ahead = panel.weights + (LEAD * LINE + panel.lines * (LINE - pace))
    for index in range(tiles):
        tile = _sum_tile(x + index * TILE * panel.row_size, panel, multipliers, ahead, PLANES, pace)
        _store_tile(sums + index * TILE * LANES, tile)
        ahead = ahead + panel.lines * pace


@kernel
def _sum_many_tiles(
    x: Pointer, tiles: int, panel: Panel, multipliers: Pointer, sums: Pointer
) -> None:
    """Arithmetic is the bound, so each tile prefetches just one plane of the next panel."""
    for index in range(tiles):
        ahead = panel.weights + (panel.lines * LINE + index % PLANES * panel.plane)
        tile = _sum_tile(x + index * TILE * panel.row_size, panel, multipliers, ahead, 1, LINE)
        _store_tile(sums + index * TILE * LANES, tile)


@kernel
def _sum_rows(x: Pointer, rows: int, panel: Panel, multipliers: Pointer, sums: Pointer) -> None:
    """One row or two."""
    first = second = splat(0)
    if multipliers is not None:
        first = add_to_row(first, x, panel.weights, panel.plane)
        second = add_to_row(second, x + LANES, panel.weights, panel.plane)
    for line in range(0 if multipliers is None else 1, panel.lines):
        first = _add_line_to_row(first, x, panel, multipliers, line)
        if rows == 2:
            second = _add_line_to_row(second, x + LANES, panel, multipliers, line)
    store(sums, first)
    store(sums + LANES, second)


@inlined
def _sum_panel(x: Pointer, rows: int, panel: Panel, multipliers: Pointer, sums: Pointer) -> None:
    tiles = (rows + 1) // TILE
    if tiles >= PLANES:
        _sum_many_tiles(x, tiles, panel, multipliers, sums)
    elif tiles:
        _sum_few_tiles(x, tiles, panel, multipliers, sums)
    done = tiles * TILE
    if done < rows:
        _sum_rows(x + done * panel.row_size, rows - done, panel, multipliers, sums + done * LANES)


def scratch_bytes(rows: int) -> int:
    """What one thread needs for `multiply`."""
    return 4 * LANES * (rows + 1)


@kernel
def multiply(op: Record, state: Record, rows: int, output: int, scratch: int) -> None:
    """The quantized rows times the panel that begins with `output`."""
    matrix, x, sums = op.matrix, int16s(state.quantized), int32s(scratch)
    panel = Panel(panel_of(matrix, output), matrix.plane, matrix.columns // LANES, matrix.row_size)
    targets = floats(op.target) + output
    for row in range(rows):  # far apart, and for the head far from any cache
        prefetch(targets + row * op.target_stride)
    if matrix.precision == 8:
        _sum_panel(x, rows, panel, multipliers_of(matrix, output), sums)
    else:
        _sum_panel(x, rows, panel, None, sums)
    surpluses = load(int32s(matrix.surpluses) + output)
    scales = load(floats(matrix.scales) + output)
    bias = load(floats(op.bias) + output) if op.bias else splat(0.0)
    for row in range(rows):
        exact = to_floats(load(sums + row * LANES) - surpluses - int32s(state.surpluses)[row])
        result = multiply_add(exact * scales, floats(state.quantized_scales)[row], bias)
        target = targets + row * op.target_stride
        store(target, result + load(target) if op.accumulate else result)
