"""Attention over pages, with one arithmetic for prefill and decoding, on any number of threads.

Keys and values are always read back from the pages, in segments of 256 fixed positions. A segment
stays in a near cache while all of a block's queries meet it. Each gets a partial result from it,
and a query's partial results are merged in order.

Usually one thread takes a block's key head through all its segments, and merges as it goes. Where
that would leave threads idle, the step is split: threads share out the segments, and a second
instruction merges what they stored. The operations and their order are the same either way.
"""

from typing import NamedTuple

import numpy as np

from inkstream.backends.cpu.formats.layout import TILE, row_of
from inkstream.backends.cpu.kernels.attention_tile import (
    SEGMENT,
    SEGMENT_PAGES,
    STRETCH_PAGES,
    Queries,
    mix,
    score,
    softmax,
)
from inkstream.backends.cpu.kernels.kv_cache import KvHead, kv_head_of, quantize_head
from inkstream.backends.cpu.records import BLOCK_ROWS, Record, Records
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.maths import exp
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int16s, int32s
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    lane_max,
    load,
    multiply_add,
    padded,
    splat,
    store,
)
from inkstream.backends.interface import MEBIBYTE, PAGE_SIZE

PEAK, TOTAL, SCALE, MIXED = 0, 1, 2, LANES
"""A partial result's floats: the largest score, the softmax's denominator, the query's scale, and
the mix of values [D], which is not yet divided by the denominator."""

PARTIAL_BYTES = 64 * MEBIBYTE
"""Room for a split step's partial results. A step that needs more is not split."""

SHARES_PER_THREAD = 4
"""A step is split if one key head of one block is more than such a share of a thread's work."""


class Work(NamedTuple):
    """A thread's scratch memory, for the Q queries of a block that share a key head."""

    size: int  # D, padded to whole vectors
    partials: Pointer  # [Q, MIXED + D]
    newest: Pointer  # [TILE, MIXED]: the start of a tile's partial results
    mixed: Pointer  # [TILE, D]: the rest of them
    scores: Pointer  # [TILE, SEGMENT]
    head: Pointer  # [2, D]
    oldest: Pointer  # int32 [Q]: the first position that each query sees
    ends: Pointer  # int32 [Q]
    weights: Pointer  # int16 [SEGMENT_PAGES, TILE, 16]
    integers: Pointer  # int16 [Q / TILE, D / 16, TILE, 16]


def scratch_bytes(op: Record) -> int:
    """What one thread needs for an instruction's `Work`."""
    size, queries = padded(op["head_size"]), BLOCK_ROWS * op["heads"] // op["key_heads"]
    words = (queries + TILE) * (MIXED + size) + TILE * SEGMENT + 2 * (size + queries)
    return int(4 * words + 2 * (TILE * SEGMENT + queries * size))


@inlined
def _work(scratch: int, queries: int, size: int) -> Work:
    newest = floats(scratch) + queries * (MIXED + size)
    mixed = newest + TILE * MIXED
    scores = mixed + TILE * size
    seen = scratch + 4 * ((queries + TILE) * (MIXED + size) + TILE * SEGMENT + 2 * size)
    weights = int16s(seen + 8 * padded(queries))
    return Work(
        size,
        floats(scratch),
        newest,
        mixed,
        scores,
        scores + TILE * SEGMENT,
        int32s(seen),
        int32s(seen) + queries,
        weights,
        weights + TILE * SEGMENT,
    )


@inlined
def _seen(op: Record, block: Record, offset: int) -> tuple[int, int]:
    """The oldest position that the block's row at `offset` sees, and the end of them."""
    end = int(block.end if op.bidirectional else block.position + offset + 1)
    return max(0, end - op.window), end


@inlined
def _segments(op: Record, block: Record) -> tuple[int, int]:
    """The first segment that any of the block's rows sees, and how many they see."""
    first = _seen(op, block, 0)[0] // SEGMENT
    return first, (_seen(op, block, block.rows - 1)[1] - 1) // SEGMENT + 1 - first


@inlined
def _partial_size(op: Record) -> int:
    return MIXED + padded(op.head_size)


@inlined
def _keep(kept: Pointer, partial: Pointer, mixed: Pointer, size: int) -> None:
    """Copy a partial result, whose values lie at `mixed`."""
    kept[PEAK], kept[TOTAL] = partial[PEAK], partial[TOTAL]
    for column in range(0, size, LANES):
        store(kept + (MIXED + column), load(mixed + column))


@kernel
def _merge(merged: Pointer, partial: Pointer, mixed: Pointer, size: int) -> None:
    """Add one to those of the segments before it. The side with the lower peak is scaled down."""
    lower, higher, rise = merged + MIXED, mixed, partial[PEAK] - merged[PEAK]
    totals = merged[TOTAL], partial[TOTAL]
    if rise > 0:
        merged[PEAK] = partial[PEAK]
    else:
        lower, higher, totals = higher, lower, (totals[1], totals[0])
    factors = exp(splat(-abs(rise) * merged[SCALE]))
    merged[TOTAL] = lane_max(multiply_add(totals[0], factors, totals[1]))
    for column in range(0, size, LANES):
        values = multiply_add(load(lower + column), factors, load(higher + column))
        store(merged + (MIXED + column), values)


@kernel
def _write_result(op: Record, row: int, head: int, merged: Pointer) -> None:
    target = floats(op.target) + (row * op.target_stride + head * op.head_size)
    inverse = np.float32(1) / merged[TOTAL]
    for column in range(op.head_size):
        result = merged[MIXED + column] * inverse
        target[column] = target[column] + result if op.accumulate else result


@inlined
def _prepare(op: Record, block: Record, head: int, work: Work) -> None:
    """Quantize the block's queries that share a key head, and note what each sees."""
    group, query = op.heads // op.key_heads, 0
    for offset in range(block.rows):
        row = floats(op.source) + (block.first_row + offset) * op.source_stride
        for member in range(head * group, (head + 1) * group):
            source, target = row + member * op.head_size, row_of(work.integers, work.size, query)
            scale = quantize_head(op, block, source, block.position + offset, work.head, target)
            work.partials[query * (MIXED + work.size) + SCALE] = scale * op.scale
            work.oldest[query], work.ends[query] = _seen(op, block, offset)
            query += 1


@inlined
def _attend_tile(kv: KvHead, queries: Queries, start: int, work: Work, stored: int) -> None:
    """Over the pages of one segment, from the position `start` on.

    The partial results go to their places [Q] at the address `stored`, or else are merged.
    """
    first, stop, stride = queries.tile * TILE, start + queries.pages * PAGE_SIZE, MIXED + work.size
    score(kv, queries)
    for row in range(queries.rows):
        oldest, end = work.oldest[first + row], work.ends[first + row]
        if oldest < stop and start < end:
            newest, scale = work.newest + row * MIXED, work.partials[(first + row) * stride + SCALE]
            seen = oldest - start, min(end, stop) - start
            newest[PEAK], newest[TOTAL] = softmax(kv, queries, row, scale, *seen)
    mix(kv, queries)
    for row in range(queries.rows):
        oldest, end = work.oldest[first + row], work.ends[first + row]
        if oldest < stop and start < end:
            merged = work.partials + (first + row) * stride
            newest, mixed = work.newest + row * MIXED, work.mixed + row * work.size
            if stored:
                kept = floats(stored) + (first + row) * stride
                kept[SCALE] = merged[SCALE]
                _keep(kept, newest, mixed, work.size)
            elif oldest // SEGMENT == start // SEGMENT:
                _keep(merged, newest, mixed, work.size)
            else:
                _merge(merged, newest, mixed, work.size)


@kernel
def _attend(
    op: Record, state: Record, block: Record, head: int, segments: range, stored: int, scratch: int
) -> None:
    """A block's queries that share a key head, over some segments.

    In a split step, their partial results [segments, Q] go to the address `stored`.
    """
    group, stride = op.heads // op.key_heads, _partial_size(op)
    count = block.rows * group
    work, tiles = _work(scratch, count, padded(op.head_size)), -(-count // TILE)
    _prepare(op, block, head, work)
    last_page = min(padded(work.ends[count - 1]) // PAGE_SIZE, segments.stop * SEGMENT_PAGES)
    for segment in segments:
        kept = stored + 4 * (segment - segments.start) * count * stride if stored else 0
        for tile in range(tiles):
            first, rows = tile * TILE, min(TILE, count - tile * TILE)
            oldest_stretch = work.oldest[first] // (STRETCH_PAGES * PAGE_SIZE)
            first_page = max(oldest_stretch * STRETCH_PAGES, segment * SEGMENT_PAGES)
            end = min(padded(work.ends[first + rows - 1]), (segment + 1) * SEGMENT)
            pages = end // PAGE_SIZE - first_page
            if pages > 0:
                cold, later = (
                    segment == segments.start and tile == 0,
                    last_page - first_page - pages,
                )
                memory = work.integers + first * work.size, work.scores, work.weights, work.mixed
                queries = Queries(rows, pages, cold, later, tile, tiles, *memory)
                kv = kv_head_of(op, state, block, head, first_page)
                _attend_tile(kv, queries, first_page * PAGE_SIZE, work, kept)
    if not stored:
        for offset in range(block.rows):
            for member in range(group):
                merged = work.partials + (offset * group + member) * stride
                _write_result(op, block.first_row + offset, head * group + member, merged)


@kernel
def attention_units(op: Record, state: Record, blocks: Records) -> int:
    """One for each key head of each block, or in a split step for each segment of those."""
    segments = longest = partials = 0
    for index in range(state.block_count):
        own = _segments(op, blocks[index])[1]
        segments, longest = segments + own, max(longest, own)
        partials += own * blocks[index].rows * op.heads
    uneven = longest * SHARES_PER_THREAD * state.threads > segments * op.key_heads
    split = uneven and state.threads > 1 and 4 * partials * _partial_size(op) <= PARTIAL_BYTES
    return int(op.key_heads * (segments if split else state.block_count))


@inlined
def is_split(op: Record, state: Record) -> bool:
    return bool(op.units > op.key_heads * state.block_count)


@kernel
def attend(op: Record, state: Record, blocks: Records, first: int, last: int, scratch: int) -> None:
    """The `attention_units` from `first` up to `last`."""
    if not is_split(op, state):
        for unit in range(first, last):
            block = blocks[unit // op.key_heads]
            earliest, count = _segments(op, block)
            segments = range(earliest, earliest + count)
            _attend(op, state, block, unit % op.key_heads, segments, 0, scratch)
        return
    unit, stored = 0, int(state.partials)
    for index in range(state.block_count):
        block = blocks[index]
        earliest, count = _segments(op, block)
        segment_bytes = 4 * block.rows * (op.heads // op.key_heads) * _partial_size(op)
        for head in range(op.key_heads):
            start, stop = max(first - unit, 0), min(last - unit, count)
            if start < stop:
                segments = range(earliest + start, earliest + stop)
                _attend(op, state, block, head, segments, stored + start * segment_bytes, scratch)
            unit, stored = unit + count, stored + count * segment_bytes


@kernel
def merge_segments(op: Record, state: Record, blocks: Records, index: int, head: int) -> None:
    """Finish one query head of a block, in a split step."""
    block, group, stride = blocks[index], op.heads // op.key_heads, _partial_size(op)
    earliest, count = _segments(op, block)
    before = head // group * count * block.rows * group
    for earlier in range(index):
        before += _segments(op, blocks[earlier])[1] * blocks[earlier].rows * op.heads
    apart = block.rows * group * stride
    for offset in range(block.rows):
        oldest, end = _seen(op, block, offset)
        merged = floats(state.partials) + (before + offset * group + head % group) * stride
        partial = merged = merged + (oldest // SEGMENT - earliest) * apart
        for _ in range(oldest // SEGMENT, (end - 1) // SEGMENT):
            partial = partial + apart
            _merge(merged, partial, partial + MIXED, stride - MIXED)
        _write_result(op, block.first_row + offset, head, merged)
