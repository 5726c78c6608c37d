"""The loops of an integer product. Its sums are exact, so the tiling never changes a result."""

from collections.abc import Callable
from typing import NamedTuple

from inkstream.backends.cpu.formats.layout import LINE, PLANES, SPACING, TILE, extras_of, panel_of
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.groups import QUADS
from inkstream.backends.cpu.simd.instruction_sets.choice import HOST
from inkstream.backends.cpu.simd.pairs import add_dot_pair, add_lanes, load_pairs
from inkstream.backends.cpu.simd.pointers import Pointer, prefetch
from inkstream.backends.cpu.simd.vectors import LANES, Vector, splat, store

LEAD = 4
"""The fewest lines by which prefetching stays ahead. Many more slow a single tile down."""

TWINS = HOST.registers >= 32
"""Whether there are registers for the sums of two panels."""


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
    """Kernels that add one line of every plane, term by term, to a row, a tile or twins.

    Terms go in twos, so that `GroupSums` are back in their registers if a loop is not unrolled.
    """

    @inlined
    def for_row(sums: Vector, x: Pointer, lines: Pointer, plane: int) -> Vector:
        for index in range(0, terms, 2):
            sums = add_term(sums, x, lines, plane, index)
            sums = add_term(sums, x, lines, plane, index + 1)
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
        for index in range(0, terms, 2):
            sums = add_term_to_tile(sums, x, lines, plane, index)
            sums = add_term_to_tile(sums, x, lines, plane, index + 1)
        return sums

    @inlined
    def for_twins(sums: Twins, x: Pointer, panel: Panel, line: int) -> Twins:
        (left, right), lines = sums, panel.weights + line * LINE
        second = lines + panel.lines * LINE
        for index in range(0, terms, 2):
            left = add_term_to_tile(left, x, lines, panel.plane, index)
            right = add_term_to_tile(right, x, second, panel.plane, index)
            left = add_term_to_tile(left, x, lines, panel.plane, index + 1)
            right = add_term_to_tile(right, x, second, panel.plane, index + 1)
        return left, right

    return for_row, for_tile, for_twins


@inlined
def _add_plain(sums: Vector, x: Pointer, lines: Pointer, plane: int, index: int) -> Vector:
    return add_dot_pair(sums, x + 2 * index, load_pairs(lines + index * plane))


_plain_row, _plain_tile, add_to_twins = line_loops(_add_plain, PLANES)

SHORT_CHAINS = TWINS and HOST.add_dot_halves is not None
"""A row or a tile is then too few registers to hide the latency of a multiply-and-add. So each line
is summed from zero, and the processor overlaps the lines."""


@inlined
def empty_tile() -> Tile:
    return splat(0), splat(0), splat(0), splat(0)


@inlined
def _plain_row_from_zero(sums: Vector, x: Pointer, lines: Pointer, plane: int) -> Vector:
    return add_lanes(sums, _plain_row(splat(0), x, lines, plane))


@inlined
def _plain_tile_from_zero(sums: Tile, x: Pointer, lines: Pointer, plane: int) -> Tile:
    own = _plain_tile(empty_tile(), x, lines, plane)
    return sums[0] + own[0], sums[1] + own[1], sums[2] + own[2], sums[3] + own[3]


add_to_row = _plain_row_from_zero if SHORT_CHAINS else _plain_row
add_to_tile = _plain_tile_from_zero if SHORT_CHAINS else _plain_tile


@inlined
def _panel(matrix: Record, output: int) -> Panel:
    weights, extras = panel_of(matrix, output), extras_of(matrix, output)
    return Panel(weights, extras, matrix.plane, matrix.columns // LANES, matrix.row_size)


def panel_loop(
    add_line_to_row: Callable[[Vector, Pointer, Panel, int], Vector],
    add_line_to_tile: Callable[[Tile, Pointer, Panel, int], Tile],
    add_line_to_twins: Callable[[Twins, Pointer, Panel, int], Twins],
    outlier_line: bool,
    rows_at_once: int = TILE,
    prefetched_extras: int = 0,
) -> Callable[[Record, int, int, Pointer, int, Pointer], None]:
    """A format's `multiply_panels`. With an `outlier_line`, line 0 is plain int16.

    A format that is short of registers takes a tile in passes of `rows_at_once`. A pass stores only
    so many rows, and the compiler drops the work of the others. One whose lines take long enough
    for the processor's own prefetching to fall behind gives a line's bytes of `prefetched_extras`.
    """
    first_line = int(outlier_line)
    has_twins = TWINS and not (outlier_line and QUADS)  # quads' sums take twice the registers

    @inlined
    def prefetch_line(panel: Panel, line: int) -> None:
        if prefetched_extras:
            prefetch(panel.extras + (line + LEAD) * prefetched_extras)
            for index in range(PLANES):
                prefetch(panel.weights + (line * LINE + index * panel.plane))

    @inlined
    def sum_tile(
        x: Pointer, panel: Panel, target: Pointer, ahead: Pointer, planes: int, pace: int
    ) -> None:
        """Meanwhile, prefetch so many `planes` from `ahead` on, `pace` further for each line."""
        for first in range(0, SPACING, rows_at_once * LANES):
            sums, coming = empty_tile(), ahead
            if outlier_line:
                sums = add_to_tile(sums, x + first, panel.weights, panel.plane)
            for line in range(first_line, panel.lines):
                for index in range(planes):
                    prefetch(coming + index * panel.plane)
                coming = coming + pace
                sums = add_line_to_tile(sums, x + first, panel, line)
            for row in range(rows_at_once):
                store(target + (first + row * LANES), sums[row])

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
    def sum_row(x: Pointer, panel: Panel, target: Pointer) -> None:
        sums = splat(0)
        if outlier_line:
            sums = add_to_row(sums, x, panel.weights, panel.plane)
        for line in range(first_line, panel.lines):
            prefetch_line(panel, line + LEAD)
            sums = add_line_to_row(sums, x, panel, line)
        store(target, sums)

    @kernel
    def sum_two_rows(x: Pointer, panel: Panel, target: Pointer) -> None:
        sums = empty_tile()
        if outlier_line:
            sums = add_to_tile(sums, x, panel.weights, panel.plane)
        for line in range(first_line, panel.lines):
            prefetch_line(panel, line + LEAD)
            sums = add_line_to_tile(sums, x, panel, line)
        store(target, sums[0])
        store(target + LANES, sums[1])

    @kernel
    def sum_twins(x: Pointer, tiles: int, panel: Panel, sums: Pointer, second: Pointer) -> None:
        """Like `sum_many_tiles`, for this panel and the next, whose sums go to `second`."""
        for tile in range(tiles):
            ahead = panel.weights + (2 * panel.lines * LINE + tile % PLANES * panel.plane)
            rows, twins = x + tile * TILE * panel.row_size, (empty_tile(), empty_tile())
            if outlier_line:
                twins = add_to_twins(twins, rows, panel, 0)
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
        twinned = False
        if has_twins:  # alone, so that numba does not compile what it rules out
            twinned = count == 2 and tiles >= PLANES
            if twinned:
                sum_twins(x, tiles, _panel(matrix, first), sums, sums + apart)
        for index in range(count):
            panel, own = _panel(matrix, first + index * LANES), sums + index * apart
            if 0 < tiles < PLANES:
                sum_few_tiles(x, tiles, panel, own)
            elif tiles and not twinned:
                sum_many_tiles(x, tiles, panel, own)
            if rows - done == 1:
                sum_row(x + done * panel.row_size, panel, own + done * LANES)
            elif rows - done == 2:
                sum_two_rows(x + done * panel.row_size, panel, own + done * LANES)

    return multiply_panels
