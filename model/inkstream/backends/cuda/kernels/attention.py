"""Attention over pages, with one kernel and one arithmetic for prompts and for decoding.

A layer's pool is [pages, key heads, keys | values, PAGE_SIZE, D]. A program takes a block of rows
with all the query heads of one key head, and walks over the keys in tiles at fixed positions. A
tile that a row cannot see leaves its sums exactly as they were, so the block does not matter, and
the tiles before a sliding window are skipped. Sums are made by the matrix instruction or in
integers, so a prompt's large blocks give the same bits as the small ones of decoding.

Segments of positions are dealt in turn to `splits` programs, so that one long sequence still
occupies many multiprocessors. Rows that see past the first get their result from `merge`.
"""

import triton.language as tl

from inkstream.backends import interface
from inkstream.backends.cuda import messages
from inkstream.backends.cuda.kernels.common import (
    INFINITY,
    LARGEST_HALF,
    await_turn,
    jit,
    normalized,
    write,
)

PAGE_SIZE = tl.constexpr(interface.PAGE_SIZE)
SEGMENT = tl.constexpr(messages.SEGMENT)
BELOW_ANY_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees nothing makes no NaN
HALF_STEPS = tl.constexpr(2.0**24)  # every float16 is a whole number of these parts of 1


@jit
def store(
    queries: tl.tensor,
    pool: tl.tensor,
    qkv: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pages: tl.tensor,
    rope_rows: tl.tensor,
    rotations: tl.tensor,
    frequencies: tl.tensor,
    query_weight: tl.tensor,
    query_bias: tl.tensor,
    key_weight: tl.tensor,
    key_bias: tl.tensor,
    centered: tl.constexpr,
    epsilon: tl.constexpr,
    value_norm: tl.constexpr,
    rope_width: tl.constexpr,
    rope_gain: tl.constexpr,
    query_growth: tl.constexpr,
    original_context: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    page_stride: tl.constexpr,
    size: tl.constexpr,
    head_tile: tl.constexpr,
    size_tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """Norm and rotate a row's queries and keys, and put its keys and values in their page.

    RoPE's angles come from a table of `rotations`, or else from their `frequencies`.
    """
    await_turn(chained)
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    position = tl.load(positions + row)
    head, columns = tl.arange(0, head_tile)[:, None], tl.arange(0, size_tile)[None, :]
    half: tl.constexpr = rope_width // 2
    cos, sin = 1.0, 0.0
    if rotations is not None:
        rotation = rotations + tl.load(rope_rows + row) * rope_width + columns % half
        cos, sin = tl.load(rotation), tl.load(rotation + half)
    elif frequencies is not None:
        angles = position * tl.load(frequencies + columns % half)
        cos, sin = tl.cos(angles) * rope_gain, tl.sin(angles) * rope_gain

    is_query, is_key = (head < heads) & (columns < size), (head < key_heads) & (columns < size)
    source = qkv + (row * (heads + 2 * key_heads) + head) * size
    query = _with_rope(
        source, columns, is_query, query_weight, query_bias, cos, sin, half, size, centered, epsilon
    )
    if query_growth > 0:
        query *= 1 + query_growth * tl.log(1.0 + position // original_context)
    write(queries + (row * heads + head) * size + columns, query, is_query, False)
    if key_heads > 0:
        source += heads * size
        key = _with_rope(
            source, columns, is_key, key_weight, key_bias, cos, sin, half, size, centered, epsilon
        )
        value = tl.load(source + key_heads * size + columns, is_key, 0.0)
        if value_norm:
            value = normalized(value, columns, None, None, size, False, epsilon)
        # An overflow must show in the key. A NaN in a value would spoil the earlier rows of its
        # block despite their weights of 0, and with them a page that other sequences share.
        fits = tl.abs(value) <= LARGEST_HALF
        key, value = tl.where(fits, key, float("nan")), tl.where(fits, value, 0.0)
        page = tl.load(pages + tl.load(block_tables + row) + position // PAGE_SIZE)
        slot = _key_address(pool, page, head, position, page_stride, size) + columns
        write(slot, key, is_key, False)
        write(slot + PAGE_SIZE * size, value, is_key, False)


@jit
def attend(
    target: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    block_count: tl.tensor,
    blocks: tl.tensor,
    stops: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    add: tl.constexpr,
    causal: tl.constexpr,
    splits: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    page_stride: tl.constexpr,
    size: tl.constexpr,
    window: tl.constexpr,
    block_rows: tl.constexpr,
    query_tile: tl.constexpr,
    key_tile: tl.constexpr,
    size_tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """`parts` is [rows, heads, splits, D], and `part_weights` has the log of each one's weight."""
    await_turn(chained)
    key_head, split = tl.program_id(1), tl.program_id(2)
    group: tl.constexpr = heads // key_heads
    lanes, columns = tl.arange(0, query_tile)[:, None], tl.arange(0, size_tile)[None, :]
    for block in range(tl.program_id(0), tl.load(block_count), tl.num_programs(0)):
        first_row = tl.load(blocks + block)
        start, span_stop = tl.load(positions + first_row), tl.load(stops + first_row)
        own_pages = pages + tl.load(block_tables + first_row)
        position, block_stop = start + lanes // group, tl.minimum(start + block_rows, span_stop)
        # The last position that each row sees, and the end of what any sees.
        newest = position if causal else span_stop - 1 + 0 * lanes
        stop = block_stop if causal else span_stop
        real = (position < block_stop) & (newest >= split * SEGMENT)
        head = (first_row + lanes // group) * heads + key_head * group + lanes % group
        query = tl.load(queries + head * size + columns, real & (columns < size), 0.0)

        peak = tl.full((query_tile, 1), BELOW_ANY_SCORE, tl.float32)
        total = tl.full((query_tile, 1), 0.0, tl.float32)
        mixed = tl.full((query_tile, size_tile), 0.0, tl.float32)
        oldest = 0 if window is None else tl.maximum(start - window + 1, 0)
        for segment in range(split * SEGMENT, stop, splits * SEGMENT):
            first_tile = tl.maximum(segment, oldest // key_tile * key_tile)
            for first_key in range(first_tile, tl.minimum(segment + SEGMENT, stop), key_tile):
                seen = first_key + tl.arange(0, key_tile)
                wanted = (seen >= oldest) & (seen < stop)
                page = tl.load(own_pages + seen // PAGE_SIZE, wanted, 0)
                slots = (
                    _key_address(pool, page, key_head, seen, page_stride, size)[:, None] + columns
                )
                # Past `stop`, a page holds whatever its last owner left, which may be NaN.
                written = wanted[:, None] & (columns < size)
                keys = tl.load(slots, written, 0.0)
                values = tl.load(slots + PAGE_SIZE * size, written, 0.0)

                scores = tl.dot(query, tl.trans(keys)) * scale
                scores = tl.where(seen[None, :] <= newest, scores, -INFINITY)
                if window is not None:
                    scores = tl.where(seen[None, :] > position - window, scores, -INFINITY)
                new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
                weights, fade = tl.exp(scores - new_peak).to(tl.float16), tl.exp(peak - new_peak)
                steps = (weights.to(tl.float32) * HALF_STEPS).to(tl.int32)
                total = total * fade + tl.sum(steps, 1, keep_dims=True) * (1 / HALF_STEPS)
                mixed = tl.dot(weights, values, mixed * fade)
                peak = new_peak

        mixed /= tl.where(total == 0, 1.0, total)  # a window may hide all of a split's keys
        whole, partial = real & (newest < SEGMENT), real & (newest >= SEGMENT)
        write(target + head * size + columns, mixed, whole & (columns < size), add)
        part = head.to(tl.int64) * splits + split
        tl.store(parts + part * size + columns, mixed, partial & (columns < size))
        tl.store(part_weights + part, peak + tl.log(total), partial)


@jit
def merge(
    target: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    stops: tl.tensor,
    add: tl.constexpr,
    causal: tl.constexpr,
    splits: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    size_tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    await_turn(chained)
    row = tl.program_id(0)
    newest = tl.load(positions + row) if causal else tl.load(stops + row) - 1
    if (row >= tl.load(count)) | (newest < SEGMENT):
        return
    head = row.to(tl.int64) * heads + tl.program_id(1)
    split, columns = tl.arange(0, splits), tl.arange(0, size_tile)
    part, used, inside = head * splits + split, split * SEGMENT <= newest, columns < size
    log_weights = tl.load(part_weights + part, used, -INFINITY)
    values = tl.load(parts + part[:, None] * size + columns, used[:, None] & inside, 0.0)
    weights = tl.exp(log_weights - tl.max(log_weights, 0))
    mixed = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    write(target + head * size + columns, mixed, inside, add)


@jit
def _key_address(
    pool: tl.tensor,
    page: tl.tensor,
    key_head: tl.tensor,
    position: tl.tensor,
    page_stride: tl.constexpr,
    size: tl.constexpr,
) -> tl.tensor:
    """In 64 bits, since one layer's pool can hold more than 2^31 numbers."""
    within = (key_head * 2 * PAGE_SIZE + position % PAGE_SIZE) * size
    return pool + page.to(tl.int64) * page_stride + within


@jit
def _with_rope(
    source: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    half: tl.constexpr,
    size: tl.constexpr,
    centered: tl.constexpr,
    epsilon: tl.constexpr,
) -> tl.tensor:
    """The heads at `source`, after any norm, with RoPE in the first 2 x `half` columns."""
    values = tl.load(source + columns, mask, 0.0)
    if weight is not None:
        values = normalized(values, columns, weight, bias, size, centered, epsilon)
    if half > 0:
        turns = columns < 2 * half
        opposite = tl.where(turns, (columns + half) % (2 * half), columns)
        partners = tl.load(source + opposite, mask, 0.0)
        if weight is not None:
            partners = normalized(partners, opposite, weight, bias, size, centered, epsilon)
        turned = values * cos + tl.where(columns < half, -partners, partners) * sin
        values = tl.where(turns, turned, values)
    return values
