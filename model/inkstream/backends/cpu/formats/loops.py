"""The loops of an integer product. Its sums are exact, so the tiling never changes a result."""

from collections.abc import Callable
from typing import NamedTuple

from inkstream.backends.cpu.formats.layout import LINE, PLANES, TILE, extras_of, panel_of
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.pairs import (
    add_lanes,
    dot_halves,
    has_wide_registers,
    load_pairs,
    repeat_pair,
)
from inkstream.backends.cpu.simd.pointers import Pointer, prefetch
from inkstream.backends.cpu.simd.vectors import LANES, Vector, splat, store

LEAD = 4
"""The fewest lines by which prefetching stays ahead. Many more slow a single tile down."""


class Panel(NamedTuple):
    weights: Pointer
    extras: Pointer
    plane: int
    lines: int
    row_size: int


Tile = tuple[Vector, Vector, Vector, Vector]
Twins = tuple[Tile, Tile]
"""The sums of one tile with two neighbouring panels, which share each load of an activation."""


def line_loops(
    add_term: Callable[[Vector, Pointer, Pointer, int, int], Vector], terms: int
) -> tuple[Callable[..., Vector], Callable[..., Tile], Callable[..., Twins]]:
    """Kernels that add one line of every plane, term by term, to a row, a tile or twins."""

    @inlined
    def for_row(sums: Vector, x: Pointer, lines: Pointer, plane: int) -> Vector:
        for index in range(terms):
            sums = add_term(sums, x, lines, plane, index)
        return sums

    @inlined
    def add_term_to_tile(sums: Tile, x: Pointer, lines: Pointer, plane: int, index: int) -> Tile:
        return (
            add_term(sums[0], x, lines, plane, index),
            add_term(sums[1], x + LANES, lines, plane, index),
            add_term(sums[2], x + 2 * LANES, lines, plane, index),
            add_term(sums[3], x + 3 * LANES, lines, plane, index),
        )

    @inlined
    def for_tile(sums: Tile, x: Pointer, lines: Pointer, plane: int) -> Tile:
        for index in range(terms):
            sums = add_term_to_tile(sums, x, lines, plane, index)
        return sums

    @inlined
    def for_twins(sums: Twins, x: Pointer, panel: Panel, line: int) -> Twins:
        (left, right), lines = sums, panel.weights + line * LINE
        for index in range(terms):
            left = add_term_to_tile(left, x, lines, panel.plane, index)
            right = add_term_to_tile(right, x, lines + panel.lines * LINE, panel.plane, index)
        return left, right

    return for_row, for_tile, for_twins


@inlined
def _add_plain(sums: Vector, x: Pointer, lines: Pointer, plane: int, index: int) -> Vector:
    weights = load_pairs(lines + index * plane)
    return add_lanes(sums, dot_halves(repeat_pair(x + 2 * index), weights))


add_to_row, add_to_tile, _add_to_twins = line_loops(_add_plain, PLANES)


@inlined
def empty_tile() -> Tile:
    return splat(0), splat(0), splat(0), splat(0)


@inlined
def _panel(matrix: Record, output: int) -> Panel:
    weights, extras = panel_of(matrix, output), extras_of(matrix, output)
    return Panel(weights, extras, matrix.plane, matrix.columns // LANES, matrix.row_size)


def panel_loop(
    add_line_to_row: Callable[[Vector, Pointer, Panel, int], Vector],
    add_line_to_tile: Callable[[Tile, Pointer, Panel, int], Tile],
    add_line_to_twins: Callable[[Twins, Pointer, Panel, int], Twins],
    outlier_line: bool,
) -> Callable[[Record, int, int, Pointer, int, Pointer], None]:
    """A format's `multiply_panels`. With an `outlier_line`, line 0 is plain int16."""
    first_line = int(outlier_line)

    @inlined
    def sum_tile(
        x: Pointer, panel: Panel, target: Pointer, ahead: Pointer, planes: int, pace: int
    ) -> None:
        """Meanwhile, prefetch so many `planes` from `ahead` on, `pace` further for each line."""
        sums = empty_tile()
        if outlier_line:
            sums = add_to_tile(sums, x, panel.weights, panel.plane)
        for line in range(first_line, panel.lines):
            for index in range(planes):
                prefetch(ahead + index * panel.plane)
            ahead = ahead + pace
            sums = add_line_to_tile(sums, x, panel, line)
        for row in range(TILE):
            store(target + row * LANES, sums[row])

    @kernel
    def sum_few_tiles(x: Pointer, tiles: int, panel: Panel, sums: Pointer) -> None:
        """Memory is the bound, so all planes are kept streaming."""
        pace = -(-LINE // tiles)
        ahead = panel.weights + (LEAD * LINE + panel.lines * (LINE - pace))
        for row in range(0, tiles * TILE, TILE):
            sum_tile(x + row * panel.row_size, panel, sums + row * LANES, ahead, PLANES, pace)
            ahead = ahead + panel.lines * pace

    @kernel
    def sum_many_tiles(x: Pointer, tiles: int, panel: Panel, sums: Pointer) -> None:
        """Arithmetic is the bound, so each tile prefetches just one plane of the next panel."""
        for tile in range(tiles):
            ahead = panel.weights + (panel.lines * LINE + tile % PLANES * panel.plane)
            row = tile * TILE
            sum_tile(x + row * panel.row_size, panel, sums + row * LANES, ahead, 1, LINE)

    @kernel
    def sum_rows(x: Pointer, rows: int, panel: Panel, target: Pointer) -> None:
        """One row or two."""
        first = second = splat(0)
        if outlier_line:
            first = add_to_row(first, x, panel.weights, panel.plane)
            second = add_to_row(second, x + LANES, panel.weights, panel.plane)
        for line in range(first_line, panel.lines):
            first = add_line_to_row(first, x, panel, line)
            if rows == 2:
                second = add_line_to_row(second, x + LANES, panel, line)
        store(target, first)
        store(target + LANES, second)

    @kernel
    def sum_twins(x: Pointer, tiles: int, panel: Panel, sums: Pointer, second: Pointer) -> None:
        """Like `sum_many_tiles`, for this panel and the next, whose sums go to `second`."""
        for tile in range(tiles):
            ahead = panel.weights + (2 * panel.lines * LINE + tile % PLANES * panel.plane)
            rows, twins = x + tile * TILE * panel.row_size, (empty_tile(), empty_tile())
            if outlier_line:
                twins = _add_to_twins(twins, rows, panel, 0)
            for line in range(first_line, panel.lines):
                prefetch(ahead + 2 * line * LINE)
                prefetch(ahead + (2 * line + 1) * LINE)
                twins = add_line_to_twins(twins, rows, panel, line)
            for row in range(TILE):
                store(sums + (tile * TILE + row) * LANES, twins[0][row])
                store(second + (tile * TILE + row) * LANES, twins[1][row])

    @inlined
    def multiply_panels(
        matrix: Record, first: int, count: int, x: Pointer, rows: int, sums: Pointer
    ) -> None:
        tiles, apart = (rows + 1) // TILE, (rows + 1) * LANES
        done = tiles * TILE
        twinned = has_wide_registers() and count == 2 and tiles >= PLANES
        if twinned:
            sum_twins(x, tiles, _panel(matrix, first), sums, sums + apart)
        for index in range(count):
            panel, own = _panel(matrix, first + index * LANES), sums + index * apart
            if 0 < tiles < PLANES:
                sum_few_tiles(x, tiles, panel, own)
            elif tiles and not twinned:
                sum_many_tiles(x, tiles, panel, own)
            if done < rows:
                sum_rows(x + done * panel.row_size, rows - done, panel, own + done * LANES)

    return multiply_panels
