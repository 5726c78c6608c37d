"""From floats to the 16-bit integers that are multiplied.

Each row of weights and of activations has one scale, set so that the Euclidean norms of any two
such rows multiply to less than 2^31. By Cauchy-Schwarz, their dot product then fits an int32.
Sums may wrap around on the way, as Winograd's do until their corrections are subtracted.
"""

import math
from enum import Enum

from inkstream.backends.cpu.formats.layout import TILE
from inkstream.backends.cpu.simd.compiler import kernel
from inkstream.backends.cpu.simd.pointers import Pointer
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    lane_max,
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
)

LARGEST_NORM = 46300.0  # just under the square root of 2^31
LARGEST_ELEMENT = 32700.0
SMALLEST_SCALE = 1e-21  # covers the part of a norm that is lost when tiny squares underflow


Side = Enum("Side", "WEIGHTS ACTIVATIONS")


@kernel
def least_scale(row: Pointer, width: int, largest_norm: float, largest_element: float) -> float:
    squares = peaks = splat(0.0)
    for start in range(0, width, LANES):
        values = load_some(row + start, width - start, 0.0)
        squares = multiply_add(values, values, squares)
        peaks = maximum(magnitude(values), peaks)
    room = largest_norm - 0.5 * math.sqrt(width)  # rounding moves each element by half at most
    scale = math.sqrt(lane_sum(squares)) / room + SMALLEST_SCALE
    if scale < lane_max(peaks) / largest_element:  # false for NaN, which the scale carries on
        scale = lane_max(peaks) / largest_element
    return scale


@kernel
def quantize(
    row: Pointer, width: int, target: Pointer, largest_norm: float, largest_element: float
) -> float:
    """Write a row as integers, padded with zeros to whole vectors, and return their scale."""
    scale = least_scale(row, width, largest_norm, largest_element)
    for start in range(0, width, LANES):
        values = load_some(row + start, width - start, 0.0)
        store(target + start * TILE, narrow(to_integers(rounded(values * (1 / scale)))))
    return scale
