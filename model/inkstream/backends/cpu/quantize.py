"""From floats to the integers that are multiplied.

Each row of weights and of activations has one scale, set so that the Euclidean norms of any two
such rows multiply to less than 2^31. By Cauchy-Schwarz, their dot product then fits an int32.
"""

import math

from inkstream.backends.cpu.compiler import entry_point, kernel
from inkstream.backends.cpu.memory import Pointer, floats, int8s, int16s, int32s, uint8s
from inkstream.backends.cpu.panels import (
    FINE_COLUMNS,
    GROUP,
    multipliers_of,
    panel_of,
    place_in_panel,
    plane_size,
)
from inkstream.backends.cpu.records import Record, Records
from inkstream.backends.cpu.vectors import (
    LANES,
    lane_max,
    lane_sum,
    load,
    load_some,
    magnitude,
    maximum,
    multiply_add,
    narrow,
    rounded,
    splat,
    store,
    to_floats,
    to_integers,
)

LARGEST_NORM = 46300.0  # just under the square root of 2^31
LARGEST_NORM_BEFORE_8_BITS = 0.96 * LARGEST_NORM  # rounding a second time can add up to 3%
LARGEST_BYTE = 127
LARGEST_ELEMENT = 255.0 * LARGEST_BYTE  # fits an int16, and is also a byte times a multiplier


@kernel
def quantize(row: Pointer, width: int, target: Pointer, largest_norm: float) -> float:
    """Write a row as integers, padded with zeros to whole vectors, and return their scale."""
    squares = peaks = splat(0.0)
    for start in range(0, width, LANES):
        values = load_some(row + start, width - start, 0.0)
        squares = multiply_add(values, values, squares)
        peaks = maximum(magnitude(values), peaks)
    room = largest_norm - 0.5 * math.sqrt(width)  # rounding moves each element by half at most
    scale = math.sqrt(lane_sum(squares)) / room + 1e-30
    if scale < lane_max(peaks) / LARGEST_ELEMENT:  # false for NaN, which the scale carries on
        scale = lane_max(peaks) / LARGEST_ELEMENT
    for start in range(0, width, LANES):
        values = load_some(row + start, width - start, 0.0)
        store(target + start, narrow(to_integers(rounded(values * (1 / scale)))))
    return scale


@kernel
def _round_to_bytes(matrix: Record, output: int, row: Pointer, lost: Pointer) -> None:
    """Divide each group of a row by its multiplier, and fill in the fine columns."""
    multipliers = multipliers_of(uint8s(matrix.multipliers), matrix.columns, output)
    coarse = matrix.columns - FINE_COLUMNS
    for group in range(coarse // GROUP):
        starts = (group * GROUP, group * GROUP + LANES)
        peaks = splat(1.0)
        for start in starts:
            peaks = maximum(magnitude(to_floats(load(row + start))), peaks)
        multiplier = math.ceil(lane_max(peaks) / LARGEST_BYTE)
        multipliers[group * LANES] = multiplier
        for start in starts:
            exact = to_floats(load(row + start))
            divided = rounded(exact / multiplier)
            store(row + start, narrow(to_integers(divided)))
            store(lost + start, narrow(to_integers(exact - divided * multiplier)))
    multipliers[coarse // GROUP * LANES] = 1
    for index in range(FINE_COLUMNS):
        row[coarse + index] = lost[int32s(matrix.fine_columns)[index]]


@entry_point
def pack_rows(matrices: Records, first: int, count: int, source: int, scratch: int) -> None:
    """Pack float32 rows of `columns` each as outputs `first` onwards. `scratch` is as one row."""
    matrix = matrices[0]
    columns, row = matrix.columns, int16s(scratch)
    plane = plane_size(matrix.outputs, columns)
    largest_norm = LARGEST_NORM_BEFORE_8_BITS if matrix.multipliers else LARGEST_NORM
    for output in range(first, first + count):
        values = floats(source) + (output - first) * columns
        floats(matrix.scales)[output] = quantize(values, columns, row, largest_norm)
        if matrix.multipliers:
            _round_to_bytes(matrix, output, row, row + columns)
            coarse_panel = panel_of(int8s(matrix.weights), columns, output)
            place_in_panel(row, columns, coarse_panel, plane, output)
        else:
            panel = panel_of(int16s(matrix.weights), columns, output)
            place_in_panel(row, columns, panel, plane, output)
