"""The loops of an integer product. Its sums are exact, so the tiling never changes a result."""

from collections.abc import Callable
from typing import NamedTuple

from inkstream.backends.cpu.formats.layout import LINE, PLANES, TILE
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.pairs import add_lanes, dot_halves, load_pairs, repeat_pair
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


def line_loops(
    add_term: Callable[[Vector, Pointer, Pointer, int, int], Vector], terms: int
) -> tuple[Callable[..., Vector], Callable[..., Tile]]:
    """Kernels that add one line of every plane, term by term, to the sums of a row or a tile."""

    @inlined
    def for_row(sums: Vector, x: Pointer, lines: Pointer, plane: int) -> Vector:
        for index in range(terms):
            sums = add_term(sums, x, lines, plane, index)
        return sums

    @inlined
    def for_tile(sums: Tile, x: Pointer, lines: Pointer, plane: int) -> Tile:
        first, second, third, fourth = sums
        for index in range(terms):
            first = add_term(first, x, lines, plane, index)
            second = add_term(second, x + LANES, lines, plane, index)
            third = add_term(third, x + 2 * LANES, lines, plane, index)
            fourth = add_term(fourth, x + 3 * LANES, lines, plane, index)
        return first, second, third, fourth

    return for_row, for_tile


@inlined
def _add_plain(sums: Vector, x: Pointer, lines: Pointer, plane: int, index: int) -> Vector:
    weights = load_pairs(lines + index * plane)
    return add_lanes(sums, dot_halves(repeat_pair(x + 2 * index), weights))


add_to_row, add_to_tile = line_loops(_add_plain, PLANES)


@inlined
def empty_tile() -> Tile:
    return splat(0), splat(0), splat(0), splat(0)


def panel_loop(
    add_line_to_row: Callable[[Vector, Pointer, Panel, int], Vector],
    add_line_to_tile: Callable[[Tile, Pointer, Panel, int], Tile],
    outlier_line: bool,
) -> Callable[[Record, Panel, Pointer, int, Pointer], None]:
    """A format's `multiply_panel`. With an `outlier_line`, line 0 is plain int16."""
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

    @inlined
    def multiply_panel(matrix: Record, panel: Panel, x: Pointer, rows: int, sums: Pointer) -> None:
        tiles = (rows + 1) // TILE
        if tiles >= PLANES:
            sum_many_tiles(x, tiles, panel, sums)
        elif tiles:
            sum_few_tiles(x, tiles, panel, sums)
        done = tiles * TILE
        if done < rows:
            sum_rows(x + done * panel.row_size, rows - done, panel, sums + done * LANES)

    return multiply_panel
