"""Rounds weights to `int4`'s levels with error feedback, as GPTQ does.

Inputs are correlated, so the weights that are still to be rounded can make up for much of the
error of those that have been. With H = F' D F as the inputs' second moments, F unit upper
triangular and D diagonal, the errors e of a row cost the sum of D (F e)^2. Columns are rounded from
the last to the first, each to the level that brings its own term closest to 0.

The columns are the outliers and then the groups. They are cut into blocks, each with an F of its
own. The outliers begin every block, and take up what is left of its error, since they have 16 bits.
Each lane works on one output, and every sum has a fixed order.
"""

from typing import NamedTuple

from inkstream.backends.cpu.formats.int4 import LARGEST_MULTIPLIER, LEVELS, pack_panel, to_bytes
from inkstream.backends.cpu.formats.int8 import STRIPES, ZERO_POINT
from inkstream.backends.cpu.formats.layout import TILE
from inkstream.backends.cpu.formats.loops import Tile
from inkstream.backends.cpu.formats.quantize import LARGEST_ELEMENT, LARGEST_NORM, SMALLEST_SCALE
from inkstream.backends.cpu.records import OUTLIERS, Record, Records
from inkstream.backends.cpu.simd.compiler import entry_point, inlined, kernel
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int32s
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    Vector,
    lane_bits,
    load,
    magnitude,
    maximum,
    multiply_add,
    rounded,
    splat,
    square_root,
    store,
    to_floats,
    to_integers,
    where,
)

CODE_CURVE = (1.045e-08, 8.333e-08, -4.835e-05, -5.151e-05, 0.2134, 7.922)
"""A polynomial from a level to its index, fitted to the midpoints between the levels."""
CANDIDATES, LEAST_CANDIDATE, CANDIDATE_STEP = 10, 0.86, 0.035
"""The multipliers that are tried, as shares of the one that just reaches a group's peak."""
HEADROOM = 1.15
"""For a row's norm and its largest weights, which feedback and the search may raise."""


class _Work(NamedTuple):
    """Each is [columns, 16 outputs], or shorter."""

    weights: Pointer
    targets: Pointer
    errors: Pointer
    codes: Pointer
    multipliers: Pointer


WORK_ARRAYS = len(_Work._fields)


@kernel
def _combine(numbers: Pointer, apart: int, step: int, vectors: Pointer, count: int) -> Tile:
    """For each row of a tile, the sum over i of `numbers[row * apart + i * step]` x vector i."""
    first = second = third = fourth = splat(0.0)
    for index in range(count):
        vector, own = load(vectors + index * LANES), numbers + index * step
        first = multiply_add(vector, own[0], first)
        second = multiply_add(vector, own[apart], second)
        third = multiply_add(vector, own[2 * apart], third)
        fourth = multiply_add(vector, own[3 * apart], fourth)
    return first, second, third, fourth


@entry_point
def sum_moments(samples: int, count: int, size: int, moments: int) -> None:
    """From samples [size / 16, count, 16], the upper triangle of their moments [size, size]."""
    for column in range(0, size, LANES):
        vectors = floats(samples) + column * count
        for row in range(0, column + LANES, TILE):
            numbers = floats(samples) + (row // LANES * LANES * count + row % LANES)
            sums = _combine(numbers, 1, LANES, vectors, count)
            for index in range(TILE):
                store(floats(moments) + ((row + index) * size + column), sums[index])


@entry_point
def factor(moments: int, size: int) -> None:
    """Turn an upper triangle of H into that of F, in place, with D on the diagonal."""
    for pivot in range(size):
        own = floats(moments) + pivot * size
        inverse = 1 / own[pivot]
        for row in range(pivot + 1, size):
            other, share = floats(moments) + row * size, splat(-own[row] * inverse)
            for column in range(row - row % LANES, size, LANES):
                store(other + column, multiply_add(load(own + column), share, load(other + column)))
        for column in range(pivot + 1, size):
            own[column] *= inverse


@inlined
def _clamped(values: Vector, limit: float) -> Vector:
    return where(values < limit, maximum(values, splat(-float(limit))), float(limit))


@inlined
def _code_of(values: Vector) -> Vector:
    """The index of the nearest level, or near a midpoint perhaps of the second nearest."""
    values, code = _clamped(values, -LEVELS[0]), splat(CODE_CURVE[0])
    for coefficient in CODE_CURVE[1:]:
        code = multiply_add(code, values, coefficient)
    return to_integers(rounded(where(code < 15.0, code, 15.0)))


@inlined
def _level_of(code: Vector) -> Vector:
    return to_floats((to_bytes(code) + (128 - ZERO_POINT) & 255) - 128)


@kernel
def _best_multiplier(targets: Pointer, corner: Pointer, size: int) -> Vector:
    """For one group. `corner` is its first element on the diagonal of F [size, size].

    The feedback within a group is weak and slow to follow, so the search leaves it out.
    """
    peak = splat(0.0)
    for stripe in range(STRIPES):
        target = load(targets + stripe * LANES)
        peak = where(magnitude(target) > magnitude(peak), target, peak)
    sign, reach = where(peak > 0.0, -1.0, 1.0), magnitude(peak) / -LEVELS[0]
    best, least = sign, splat(3e38)
    for candidate in range(CANDIDATES):
        whole = rounded(reach * (LEAST_CANDIDATE + candidate * CANDIDATE_STEP))
        multiplier = _clamped(maximum(whole, splat(1.0)), LARGEST_MULTIPLIER) * sign
        inverse, cost = 1.0 / multiplier, splat(0.0)
        for stripe in range(STRIPES):
            target = load(targets + stripe * LANES)
            miss = target - _level_of(_code_of(target * inverse)) * multiplier
            cost = multiply_add(miss * miss, corner[stripe * (size + 1)], cost)
        best, least = where(cost < least, multiplier, best), where(cost < least, cost, least)
    return best


@kernel
def _round_block(first: int, groups: int, factors: Pointer, size: int, work: _Work) -> Vector:
    """Round `groups` groups from the `first` on, and return the sum of their squares."""
    squares, end = splat(0.0), OUTLIERS + groups * STRIPES
    for group in range(groups - 1, -1, -1):
        start, column = OUTLIERS + group * STRIPES, OUTLIERS + (first + group) * STRIPES
        weights, errors = work.weights + column * LANES, work.errors + start * LANES
        corner = factors + start * (size + 1)
        for row in range(0, STRIPES, TILE):
            done = errors + STRIPES * LANES
            sums = _combine(corner + (row * size + STRIPES), size, 1, done, end - start - STRIPES)
            for index in range(TILE):
                place = (row + index) * LANES
                store(work.targets + place, load(weights + place) + sums[index])
        multiplier = _best_multiplier(work.targets, corner, size)
        store(work.multipliers + (first + group) * LANES, to_integers(multiplier))
        inverse = 1.0 / multiplier
        for stripe in range(STRIPES - 1, -1, -1):
            target = load(work.targets + stripe * LANES)
            for later in range(STRIPES - 1, stripe, -1):
                share = corner[stripe * size + later]
                target = multiply_add(load(errors + later * LANES), share, target)
            code = _code_of(target * inverse)
            weight = _level_of(code) * multiplier
            store(work.codes + (column + stripe) * LANES, code)
            store(errors + stripe * LANES, load(weights + stripe * LANES) - weight)
            squares = multiply_add(weight, weight, squares)
    for column in range(OUTLIERS - 1, -1, -1):
        change = splat(0.0)
        for done in range(end - 1, column, -1):
            share = factors[column * size + done]
            change = multiply_add(load(work.errors + done * LANES), share, change)
        store(work.errors + column * LANES, 0.0 - change)
        store(work.weights + column * LANES, load(work.weights + column * LANES) + change)
    return squares


@kernel
def _least_scales(weights: Pointer, columns: int) -> Vector:
    squares = scales = splat(0.0)
    for column in range(columns):
        values = load(weights + column * LANES)
        squares = multiply_add(values, values, squares)
        largest = LARGEST_ELEMENT if column < OUTLIERS else LARGEST_MULTIPLIER * -LEVELS[0]
        scales = maximum(magnitude(values) * (1 / largest), scales)
    return maximum(scales, square_root(squares) * (1 / LARGEST_NORM)) * HEADROOM + SMALLEST_SCALE


@kernel
def _round_panel(
    matrix: Record, source: Pointer, factors: Pointer, size: int, work: _Work
) -> Vector:
    """Returns the outputs' scales. One whose row comes out too long for an int32 is raised."""
    groups, per_block = matrix.extra_bytes, (size - OUTLIERS) // STRIPES
    columns = OUTLIERS + groups * STRIPES
    scales = _least_scales(source, columns)
    while True:
        inverse, squares = 1.0 / scales, splat(0.0)
        for place in range(0, columns * LANES, LANES):
            store(work.weights + place, load(source + place) * inverse)
        for block, first in enumerate(range(0, groups, per_block)):
            own = factors + block * size * size
            squares += _round_block(first, min(per_block, groups - first), own, size, work)
        for place in range(0, OUTLIERS * LANES, LANES):
            weight = rounded(_clamped(load(work.weights + place), LARGEST_ELEMENT))
            store(work.codes + place, to_integers(weight))
            squares = multiply_add(weight, weight, squares)
        too_long = where(scales < 3e38, squares, 0.0) > LARGEST_NORM**2
        if not lane_bits(too_long):
            return scales
        scales = where(too_long, scales * HEADROOM, scales)


@entry_point
def round_panel(
    matrices: Records, first: int, source: int, factors: int, size: int, memory: int
) -> None:
    """Pack float32 [columns, 16] as the outputs from `first` on. F is [blocks, size, size]."""
    matrix = matrices[0]
    each = (OUTLIERS + matrix.extra_bytes * STRIPES) * LANES
    reals, integers = floats(memory), int32s(memory) + 3 * each
    work = _Work(reals, reals + each, reals + 2 * each, integers, integers + each)
    scales = _round_panel(matrix, floats(source), floats(factors), size, work)
    store(floats(matrix.scales) + first, scales)
    pack_panel(matrix, first, work.codes, work.multipliers)
