"""Attention over pages, with one arithmetic for prefill and decoding.

Keys and values are always read back from the pages. Softmax weights are quantized in stretches of
64 fixed positions, which are added up in order. What a query cannot see adds an exact zero,
so the stretches before a sliding window can be skipped without changing a bit.
"""

import math
from typing import NamedTuple

from inkstream.backends.cpu.formats.layout import LINE, SPACING, TILE
from inkstream.backends.cpu.formats.loops import add_to_row, add_to_tile, empty_tile
from inkstream.backends.cpu.kernels.kv_cache import (
    KEYS,
    VALUES,
    KvHead,
    fetch_again,
    fetch_ahead,
    key_panel,
    key_plane,
    key_scales,
    kv_head_of,
    quantize_head,
    value_panel,
    value_scales,
)
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel, shared
from inkstream.backends.cpu.simd.maths import exp
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int16s, prefetch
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
    padded,
    rounded,
    splat,
    store,
    to_floats,
    to_integers,
)
from inkstream.backends.interface import PAGE_SIZE

STRETCH_PAGES = 4
WEIGHT_SUM = 32700.0  # of a stretch's weights, so that their product with values fits an int32


class Queries(NamedTuple):
    """Up to `TILE` queries that share a key head, with room for their work."""

    rows: int
    pages: int  # that the last of them sees, which hold P positions
    first_reading: bool  # whether the keys and values must come from memory, not a cache
    integers: Pointer  # [D / 16, TILE, 16]
    scores: Pointer  # [TILE, P]
    weights: Pointer  # [pages, TILE, 16]
    mixed: Pointer  # [TILE, D]


@shared
def scratch_bytes(head_size: int, context: int) -> int:
    """What one thread needs for `attend`."""
    return 4 * (LANES + 2 * padded(head_size)) + 6 * TILE * (padded(head_size) + padded(context))


@kernel
def _score(kv: KvHead, queries: Queries) -> None:
    """Queries times keys, into `scores`, which still lack each query's own scale."""
    size, plane, length = kv.size, key_plane(kv), queries.pages * PAGE_SIZE
    for page in range(queries.pages):
        if queries.first_reading:
            fetch_ahead(kv, page, queries.pages, KEYS)
        elif page + 1 < queries.pages:
            prefetch(key_scales(kv, page + 1))
            prefetch(value_scales(kv, page + 1))
            fetch_again(key_panel(kv, page + 1), size)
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
                store(target + query * length, to_floats(sums[query]) * scales)


@kernel
def _softmax(
    kv: KvHead, queries: Queries, query: int, scale: float, visible: int, window: int
) -> float:
    """One query's scores, to quantized weights of the values. Returns the softmax's denominator.

    The scale of each stretch's weights takes the place of its first score.
    """
    scores = queries.scores + query * queries.pages * PAGE_SIZE
    peaks, total = splat(-math.inf), splat(0.0)
    for hidden in range(visible - window):
        scores[hidden] = -math.inf
    for start in range(0, visible, LANES):
        peaks = maximum(load_some(scores + start, visible - start, -math.inf), peaks)
    peak = lane_max(peaks)
    for page in range(queries.pages):
        start = page * PAGE_SIZE
        shares = exp((load_some(scores + start, visible - start, -math.inf) - peak) * scale)
        total += shares
        store(scores + start, shares * load_some(value_scales(kv, page), visible - start, 0.0))
    for hidden in range(visible - window):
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
    return lane_sum(total)


@inlined
def _add_scaled(target: Pointer, sums: Vector, scale: float) -> None:
    store(target, multiply_add(to_floats(sums), scale, load(target)))


@kernel
def _mix(kv: KvHead, queries: Queries) -> None:
    """Weights times values, into `mixed`."""
    size, length = kv.size, queries.pages * PAGE_SIZE
    for start in range(0, TILE * size, LANES):
        store(queries.mixed + start, splat(0.0))
    for first in range(0, queries.pages, STRETCH_PAGES):
        stretch = range(first, min(first + STRETCH_PAGES, queries.pages))
        units = queries.scores + first * PAGE_SIZE
        if queries.first_reading:
            for page in stretch:
                fetch_ahead(kv, page, queries.pages, VALUES)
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
                    values = value_panel(kv, page, column)
                    later = min(page + STRETCH_PAGES, queries.pages - 1)
                    fetch_again(value_panel(kv, later, column), LANES)
                    sums = add_to_tile(sums, weights, values, LINE)
                for query in range(TILE):
                    _add_scaled(target + query * size, sums[query], units[query * length])


@inlined
def _queries(count: int, pages: int, first_reading: bool, size: int, scratch: int) -> Queries:
    length = pages * PAGE_SIZE
    mixed, integers = floats(scratch), int16s(scratch + 4 * TILE * (size + length))
    scores, weights = mixed + TILE * size, integers + TILE * size
    return Queries(count, pages, first_reading, integers, scores, weights, mixed)


@inlined
def _visible(op: Record, block: Record, offset: int) -> int:
    """How many positions the block's row at `offset` sees, before any window."""
    return int(block.end if op.bidirectional else block.position + offset + 1)


@kernel
def attend(op: Record, state: Record, block: Record, head: int, scratch: int) -> None:
    """All of a block's queries that share one key head."""
    group, size = op.heads // op.key_heads, padded(op.head_size)
    scales, work = floats(scratch), floats(scratch) + LANES
    for first in range(0, block.rows * group, TILE):
        count = min(TILE, block.rows * group - first)
        oldest = max(0, block.position + first // group - op.window + 1)
        skipped = oldest // (STRETCH_PAGES * PAGE_SIZE) * STRETCH_PAGES
        kv = kv_head_of(op, state, block, head, skipped)
        pages = padded(_visible(op, block, (first + count - 1) // group)) // PAGE_SIZE - skipped
        queries = _queries(count, pages, first == 0, size, scratch + 4 * (LANES + 2 * size))
        for query in range(count):
            offset, member = divmod(first + query, group)
            source = floats(op.source) + (block.first_row + offset) * op.source_stride
            source = source + (head * group + member) * op.head_size
            target = queries.integers + query * LANES
            scales[query] = quantize_head(op, source, block.position + offset, work, target)
        _score(kv, queries)
        for query in range(count):
            visible = _visible(op, block, (first + query) // group) - skipped * PAGE_SIZE
            scale = scales[query] * op.scale
            scales[query] = 1 / _softmax(kv, queries, query, scale, visible, op.window)
        _mix(kv, queries)
        for query in range(count):
            offset, member = divmod(first + query, group)
            target = floats(op.target) + (block.first_row + offset) * op.target_stride
            target = target + (head * group + member) * op.head_size
            mixed, scale = queries.mixed + query * size, scales[query]
            for column in range(op.head_size):
                result = mixed[column] * scale
                target[column] = target[column] + result if op.accumulate else result
