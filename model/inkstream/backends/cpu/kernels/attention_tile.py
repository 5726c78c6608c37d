"""Attention of up to four queries over a few pages: scores, softmax, and the mix of values.

Softmax weights are quantized in stretches of 64 fixed positions, which are added up in order. What
a query cannot see adds an exact zero, so the other queries of its tile never change a bit.
"""

import math
from typing import NamedTuple

from inkstream.backends.cpu.formats.layout import LINE, SPACING, TILE
from inkstream.backends.cpu.formats.loops import add_to_row, add_to_tile, empty_tile
from inkstream.backends.cpu.kernels.kv_cache import (
    KEYS,
    VALUES,
    KvHead,
    fetch_ahead,
    fetch_lines,
    key_panel,
    key_plane,
    key_scales,
    share_of_block,
    value_panel,
    value_scales,
)
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.maths import exp
from inkstream.backends.cpu.simd.pointers import Pointer
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    Vector,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    multiply_add,
    narrow,
    rounded,
    splat,
    store,
    to_floats,
    to_integers,
)
from inkstream.backends.interface import PAGE_SIZE

STRETCH_PAGES = 4
SEGMENT_PAGES = 16
SEGMENT = SEGMENT_PAGES * PAGE_SIZE
"""The most positions that are taken at once."""
WEIGHT_SUM = 32700.0  # of a stretch's weights, so that their product with values fits an int32


class Queries(NamedTuple):
    """Up to `TILE` queries that share a key head, with room for their work."""

    rows: int
    pages: int  # that the last of them sees
    cold: bool  # whether these pages must come from memory, not a cache
    later_pages: int  # that follow them, and are prefetched meanwhile
    tile: int  # which of the `tiles` that share that work this is
    tiles: int
    integers: Pointer  # [D / 16, TILE, 16]
    scores: Pointer  # [TILE, SEGMENT]
    weights: Pointer  # [SEGMENT_PAGES, TILE, 16]
    mixed: Pointer  # [TILE, D]


@inlined
def _prefetch(kv: KvHead, queries: Queries, page: int, half: int, share: range) -> None:
    """One tile is bound by memory, and streams. Several have time to fetch the next segment."""
    if queries.cold or queries.tiles == 1:
        fetch_ahead(kv, page, queries.pages, queries.later_pages, half)
    if queries.tiles > 1 and page < queries.later_pages:
        fetch_lines(kv, queries.pages + page, share)


@kernel
def score(kv: KvHead, queries: Queries) -> None:
    """Queries times keys, into `scores`, which still lack each query's own scale."""
    size, plane = kv.size, key_plane(kv)
    share = share_of_block(kv, 2 * queries.tile + KEYS, 2 * queries.tiles)
    for page in range(queries.pages):
        _prefetch(kv, queries, page, KEYS, share)
        keys, scales = key_panel(kv, page), load(key_scales(kv, page))
        target = queries.scores + page * PAGE_SIZE
        if queries.rows == 1:
            own = splat(0)
            for line in range(size // LANES):
                own = add_to_row(own, queries.integers + line * SPACING, keys + line * LINE, plane)
            store(target, to_floats(own) * scales)
        else:
            sums = empty_tile()
            for line in range(size // LANES):
                x = queries.integers + line * SPACING
                sums = add_to_tile(sums, x, keys + line * LINE, plane)
            for query in range(TILE):
                store(target + query * SEGMENT, to_floats(sums[query]) * scales)


@kernel
def softmax(
    kv: KvHead, queries: Queries, query: int, scale: float, oldest: int, end: int
) -> tuple[float, float]:
    """One query's scores from `oldest` to `end`, to quantized weights of the values.

    Returns the largest score, and the softmax's denominator relative to it. The scale of each
    stretch's weights takes the place of its first score.
    """
    scores = queries.scores + query * SEGMENT
    peaks, total = splat(-math.inf), splat(0.0)
    for hidden in range(oldest):
        scores[hidden] = -math.inf
    for start in range(0, end, LANES):
        peaks = maximum(load_some(scores + start, end - start, -math.inf), peaks)
    peak = lane_max(peaks)
    for page in range(queries.pages):
        start = page * PAGE_SIZE
        shares = exp((load_some(scores + start, end - start, -math.inf) - peak) * scale)
        total += shares
        store(scores + start, shares * load_some(value_scales(kv, page), end - start, 0.0))
    for hidden in range(oldest):
        scores[hidden] = 0.0  # its value's scale may be NaN
    for first in range(0, queries.pages, STRETCH_PAGES):
        stretch, sums = range(first, min(first + STRETCH_PAGES, queries.pages)), splat(0.0)
        for page in stretch:
            sums += load(scores + page * PAGE_SIZE)
        unit = lane_sum(sums) * (1 / WEIGHT_SUM) + 1e-36
        for page in stretch:
            weights = rounded(load(scores + page * PAGE_SIZE) * (1 / unit))
            store(queries.weights + (page * TILE + query) * PAGE_SIZE, narrow(to_integers(weights)))
        scores[first * PAGE_SIZE] = unit
    return peak, lane_sum(total)


@inlined
def _add_scaled(target: Pointer, sums: Vector, scale: float) -> None:
    store(target, multiply_add(to_floats(sums), scale, load(target)))


@kernel
def mix(kv: KvHead, queries: Queries) -> None:
    """Weights times values, into `mixed`."""
    size, share = kv.size, share_of_block(kv, 2 * queries.tile + VALUES, 2 * queries.tiles)
    for start in range(0, TILE * size, LANES):
        store(queries.mixed + start, splat(0.0))
    for first in range(0, queries.pages, STRETCH_PAGES):
        stretch = range(first, min(first + STRETCH_PAGES, queries.pages))
        units = queries.scores + first * PAGE_SIZE
        for page in stretch:
            _prefetch(kv, queries, page, VALUES, share)
        for column in range(0, size, LANES):
            target = queries.mixed + column
            if queries.rows == 1:
                own = splat(0)
                for page in stretch:
                    weights = queries.weights + page * SPACING
                    own = add_to_row(own, weights, value_panel(kv, page, column), LINE)
                _add_scaled(target, own, units[0])
            else:
                sums = empty_tile()
                for page in stretch:
                    weights = queries.weights + page * SPACING
                    sums = add_to_tile(sums, weights, value_panel(kv, page, column), LINE)
                for query in range(TILE):
                    _add_scaled(target + query * size, sums[query], units[query * SEGMENT])
