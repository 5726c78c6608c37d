"""From floats to the 16-bit integers that are multiplied.

Each row of weights and of activations has one scale, set so that the Euclidean norms of any two
such rows multiply to less than 2^31. By Cauchy-Schwarz, their dot product then fits an int32.
"""

import math

from inkstream.backends.cpu.compiler import kernel
from inkstream.backends.cpu.memory import Pointer
from inkstream.backends.cpu.pairs import dot_halves, load_pairs
from inkstream.backends.cpu.panels import SPACING, TILE
from inkstream.backends.cpu.tiles import CROSSING
from inkstream.backends.cpu.vectors import (
    LANES,
    lane_max,
    lane_numbers,
    lane_sum,
    load_some,
    magnitude,
    maximum,
    multiply_add,
    narrow,
    rounded,
    splat,
    store,
    to_integers,
    where,
)

LARGEST_NORM = 46300.0  # just under the square root of 2^31
LARGEST_ELEMENT = 32700.0
LARGEST_WEIGHT = 8000.0
LARGEST_ACTIVATION = LARGEST_ELEMENT - LARGEST_WEIGHT
"""A crossed product adds a weight to an activation, and it is activations that have outliers."""


@kernel
def finest_scale(row: Pointer, width: int, largest_norm: float, largest_element: float) -> float:
    squares = peaks = splat(0.0)
    for start in range(0, width, LANES):
        values = load_some(row + start, width - start, 0.0)
        squares = multiply_add(values, values, squares)
        peaks = maximum(magnitude(values), peaks)
    room = largest_norm - 0.5 * math.sqrt(width)  # rounding moves each element by half at most
    scale = math.sqrt(lane_sum(squares)) / room + 1e-30
    if scale < lane_max(peaks) / largest_element:  # false for NaN, which the scale carries on
        scale = lane_max(peaks) / largest_element
    return scale


@kernel
def quantize(
    row: Pointer, width: int, target: Pointer, largest_norm: float, largest_element: float
) -> float:
    """Write a row as integers, padded with zeros to whole vectors, and return their scale."""
    scale = finest_scale(row, width, largest_norm, largest_element)
    for start in range(0, width, LANES):
        values = load_some(row + start, width - start, 0.0)
        store(target + start * TILE, narrow(to_integers(rounded(values * (1 / scale)))))
    return scale


@kernel
def surplus_of(row: Pointer, columns: int) -> int:
    """What a quantized row adds to every crossed product that it is part of."""
    sums = splat(0)
    for start in range(0, columns * TILE, SPACING):
        sums += dot_halves(load_pairs(row + start), load_pairs(row + (start + CROSSING)))
    return int(lane_sum(where(lane_numbers() < CROSSING // 2, sums, 0)))
