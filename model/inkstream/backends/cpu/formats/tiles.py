"""The innermost loops: one line of each of a panel's planes, times one row or a tile of four."""

from collections.abc import Callable

from inkstream.backends.cpu.formats.panels import PLANES, SPACING
from inkstream.backends.cpu.simd.compiler import inlined
from inkstream.backends.cpu.simd.pairs import (
    add_halves,
    add_lanes,
    dot_bytes,
    dot_halves,
    load_pairs,
    repeat_pair,
)
from inkstream.backends.cpu.simd.pointers import Pointer
from inkstream.backends.cpu.simd.vectors import LANES, Vector, splat

CROSS_DISTANCE = LANES // 2
"""Each of a line's first 8 inputs is crossed with the one this far on."""

Tile = tuple[Vector, Vector, Vector, Vector]
Term = Callable[[Vector, Pointer, Pointer, int, int], Vector]
RowLoop = Callable[[Vector, Pointer, Pointer, int], Vector]
TileLoop = Callable[[Tile, Pointer, Pointer, int], Tile]


def _loops(add_term: Term, terms: int) -> tuple[RowLoop, TileLoop]:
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


@inlined
def _add_crossed(sums: Vector, x: Pointer, lines: Pointer, plane: int, index: int) -> Vector:
    """Winograd's inner product: (x + w')(x' + w) is xw + x'w', plus a surplus of xx' + ww'.

    It trades half of the multiplications for additions, which more of a core's units can do.
    """
    other = index + CROSS_DISTANCE // 2
    left = add_halves(repeat_pair(x + 2 * index), load_pairs(lines + other * plane))
    right = add_halves(repeat_pair(x + 2 * other), load_pairs(lines + index * plane))
    return add_lanes(sums, dot_halves(left, right))


@inlined
def _add_bytes(sums: Vector, x: Pointer, lines: Pointer, plane: int, index: int) -> Vector:
    weights = load_pairs(lines + index * plane)
    return add_halves(sums, dot_bytes(weights, repeat_pair(x + index * SPACING)))


add_to_row, add_to_tile = _loops(_add_plain, PLANES)
add_crossed_to_row, add_crossed_to_tile = _loops(_add_crossed, CROSS_DISTANCE // 2)
add_bytes_to_row, add_bytes_to_tile = _loops(_add_bytes, PLANES)


@inlined
def empty_tile() -> Tile:
    return splat(0), splat(0), splat(0), splat(0)
