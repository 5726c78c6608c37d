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
from inkstream.backends.cpu.kernels.kv_cache import kv_head_of, quantize_head
from inkstream.backends.cpu.records import BLOCK_ROWS, Record, Records
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.maths import exp
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int16s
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

    partials: Pointer  # [Q, MIXED + D]
    newest: Pointer  # [TILE, MIXED]: the start of a tile's partial results
    mixed: Pointer  # [TILE, D]: the rest of them
    scores: Pointer  # [TILE, SEGMENT]
    head: Pointer  # [2, D]
    weights: Pointer  # int16 [SEGMENT_PAGES, TILE, 16]
    integers: Pointer  # int16 [Q / TILE, D / 16, TILE, 16]


def scratch_bytes(op: Record) -> int:
    """What one thread needs for an instruction's `Work`."""
    size, queries = padded(op["head_size"]), BLOCK_ROWS * op["heads"] // op["key_heads"]
    return int(
        4 * (queries + TILE) * (MIXED + size) + 6 * TILE * SEGMENT + (8 + 2 * queries) * size
    )


@inlined
def _work(scratch: int, queries: int, size: int) -> Work:
    mixed = scratch + 4 * (queries * (MIXED + size) + TILE * MIXED)
    head = mixed + 4 * TILE * (size + SEGMENT)
    weights = int16s(head + 8 * size)
    return Work(
        floats(scratch),
        floats(mixed - 4 * TILE * MIXED),
        floats(mixed),
        floats(mixed) + TILE * size,
        floats(head),
        weights,
        weights + TILE * SEGMENT,
    )


@inlined
def _seen(op: Record, block: Record, offset: int) -> tuple[int, int]:
    """The oldest position that the block's row at `offset` sees, and the end of them."""
    end = int(block.end if op.bidirectional else block.position + offset + 1)
    return max(0, end - op.window), end


@inlined
def _pages(op: Record, block: Record, offset: int) -> int:
    """How many pages reach to the end of what that row sees."""
    return padded(_seen(op, block, offset)[1]) // PAGE_SIZE


@inlined
def _segments(op: Record, block: Record) -> tuple[int, int]:
    """The first segment that any of the block's rows sees, and how many they see."""
    first = _seen(op, block, 0)[0] // SEGMENT
    return first, (_seen(op, block, block.rows - 1)[1] - 1) // SEGMENT + 1 - first


@inlined
def _partial_size(op: Record) -> int:
    return MIXED + padded(op.head_size)


@kernel
def _merge(merged: Pointer, partial: Pointer, mixed: Pointer, size: int, is_first: bool) -> None:
    """Add a partial result, whose values lie at `mixed`, to those of the segments before it."""
    if is_first:
        merged[PEAK], merged[TOTAL] = partial[PEAK], partial[TOTAL]
        for column in range(0, size, LANES):
            store(merged + (MIXED + column), load(mixed + column))
        return
    lower, higher, factor = merged + MIXED, mixed, partial[PEAK] - merged[PEAK]
    totals = merged[TOTAL], partial[TOTAL]
    if factor > 0:
        merged[PEAK] = partial[PEAK]
    else:
        lower, higher, totals = higher, lower, (totals[1], totals[0])
    factors = exp(splat(-abs(factor) * merged[SCALE]))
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


@kernel
def _attend(
    op: Record,
    state: Record,
    block: Record,
    head: int,
    segments: tuple[int, int],
    stored: int,
    scratch: int,
) -> None:
    """A block's queries that share a key head, over a range of segments.

    In a split step, their partial results [segments, Q] go to the address `stored`.
    """
    group, size, stride = op.heads // op.key_heads, padded(op.head_size), _partial_size(op)
    count = block.rows * group
    work, tiles = _work(scratch, count, size), -(-count // TILE)
    for query in range(count):
        offset, member = divmod(query, group)
        source = floats(op.source) + (block.first_row + offset) * op.source_stride
        source = source + (head * group + member) * op.head_size
        target = row_of(work.integers, size, query)
        scale = quantize_head(op, block, source, block.position + offset, work.head, target)
        work.partials[query * stride + SCALE] = scale * op.scale

    last_page = min(_pages(op, block, block.rows - 1), segments[1] * SEGMENT_PAGES)
    for segment in range(*segments):
        cold, next_page = segment == segments[0], (segment + 1) * SEGMENT_PAGES
        for tile in range(tiles):
            own = range(tile * TILE, min((tile + 1) * TILE, count))
            oldest = _seen(op, block, own.start // group)[0] // PAGE_SIZE
            first_page = max(oldest - oldest % STRETCH_PAGES, segment * SEGMENT_PAGES)
            pages = min(_pages(op, block, (own.stop - 1) // group), next_page) - first_page
            if pages <= 0:
                continue
            kv = kv_head_of(op, state, block, head, first_page)
            queries = Queries(
                len(own),
                pages,
                cold and tile == 0,
                last_page - first_page - pages,
                tile,
                tiles,
                work.integers + own.start * size,
                work.scores,
                work.weights,
                work.mixed,
            )
            score(kv, queries)
            start, stop = first_page * PAGE_SIZE, (first_page + pages) * PAGE_SIZE
            for query in own:
                oldest, end = _seen(op, block, query // group)
                newest, scale = (
                    work.newest + query % TILE * MIXED,
                    work.partials[query * stride + SCALE],
                )
                if oldest < stop and start < end:
                    seen = oldest - start, min(end, stop) - start
                    newest[PEAK], newest[TOTAL] = softmax(kv, queries, query % TILE, scale, *seen)
            mix(kv, queries)
            for query in own:
                oldest, end = _seen(op, block, query // group)
                if oldest < stop and start < end:
                    merged = work.partials + query * stride
                    newest, mixed = (
                        work.newest + query % TILE * MIXED,
                        work.mixed + query % TILE * size,
                    )
                    if stored:
                        kept = floats(stored) + ((segment - segments[0]) * count + query) * stride
                        kept[SCALE] = merged[SCALE]
                        _merge(kept, newest, mixed, size, True)
                    else:
                        _merge(merged, newest, mixed, size, oldest // SEGMENT == segment)
    if not stored:
        for query in range(count):
            offset, member = divmod(query, group)
            merged = work.partials + query * stride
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
            _attend(op, state, block, unit % op.key_heads, (earliest, earliest + count), 0, scratch)
        return
    unit, stored = 0, int(state.partials)
    for index in range(state.block_count):
        block = blocks[index]
        earliest, count = _segments(op, block)
        segment_bytes = 4 * block.rows * (op.heads // op.key_heads) * _partial_size(op)
        for head in range(op.key_heads):
            start, stop = max(first - unit, 0), min(last - unit, count)
            if start < stop:
                segments = earliest + start, earliest + stop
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
            _merge(merged, partial, partial + MIXED, stride - MIXED, False)
        _write_result(op, block.first_row + offset, head, merged)
