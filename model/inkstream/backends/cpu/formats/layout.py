"""The layout that all formats share, in units of int16.

A panel is the weights of 16 outputs. A line of it holds a pair of columns for each, which is what
one multiply-and-add instruction takes. A panel's lines are dealt out over planes that lie far
apart, because several long streams draw more from memory than one does. Activations are
multiplied a tile of rows at a time, and a tile's rows are interleaved to make one stream.

    weights [PLANES, panels, columns / 16, 16 outputs, 2 columns]
    quantized rows [tiles, row_size / 16, TILE, 16]
"""

from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined
from inkstream.backends.cpu.simd.pointers import Pointer, int16s, uint8s
from inkstream.backends.cpu.simd.vectors import LANES, padded

LINE = 2 * LANES
PLANES = LANES // 2
TILE = 4
"""Rows that are multiplied at once, with their sums in registers."""
SPACING = TILE * LANES
"""From one vector of a quantized row to its next."""


def plane_size(outputs: int, columns: int) -> int:
    """In elements. The extra lines keep the planes in different cache sets."""
    return padded(outputs) * columns // PLANES + 18 * LINE


@inlined
def panel_of(matrix: Record, output: int) -> Pointer:
    return int16s(matrix.weights) + output // LANES * (matrix.columns * LANES // PLANES)


@inlined
def extras_of(matrix: Record, output: int) -> Pointer:
    """The bytes that a format keeps beside the panel of `output`."""
    return uint8s(matrix.extras) + output // LANES * LANES * matrix.extra_bytes


@inlined
def element_of(panel: Pointer, plane: int, output: int, column: int) -> Pointer:
    pair = column // 2
    return panel + (pair % PLANES * plane + pair // PLANES * LINE + output % LANES * 2 + column % 2)


@inlined
def row_of(rows: Pointer, size: int, row: int) -> Pointer:
    return rows + ((row - row % TILE) * size + row % TILE * LANES)


@inlined
def place_in_panel(row: Pointer, columns: int, panel: Pointer, plane: int, output: int) -> None:
    for line in range(columns // LANES):
        source, target = row + line * SPACING, element_of(panel, plane, output, line * LANES)
        for index in range(PLANES):
            pair = target + index * plane
            pair[0], pair[1] = source[2 * index], source[2 * index + 1]
