"""The layers that carry a state from one position to the next, in float32.

A thread takes one group of channels, or one head, through a whole span. Each position has the same
arithmetic in a prompt as in decoding, so the bits do not depend on where spans end.
"""

import math

from inkstream.backends.cpu.kernels.rowwise import normalize
from inkstream.backends.cpu.records import BLOCK_ROWS, Record, Records
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.maths import exp, sigmoid, silu, softplus
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int32s, prefetch
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    Vector,
    lane_sum,
    load,
    multiply_add,
    padded,
    splat,
    square_root,
    store,
)
from inkstream.spec import L2_EPSILON, STRIP

assert STRIP == 2 * LANES
assert BLOCK_ROWS == LANES

Pair = tuple[Vector, Vector]
"""A line of a strip. Its two vectors share each load of a key or a query."""

DECAY, STRENGTH, KEY_SCALE, QUERY_SCALE = range(0, 4 * LANES, LANES)
"""Where a block's factors lie in the scratch memory, each with a lane for each row."""
SCRATCH_BYTES = 4 * 4 * LANES


@inlined
def _cell(state: Record, block: Record, cell: int) -> Pointer:
    """The pages of a span's state are listed just before its block table."""
    index, place = divmod(cell, state.cells_per_page)
    page = int32s(state.block_tables)[block.block_table - state.state_pages + index]
    return floats(state.kv + page * state.page_bytes) + place * state.cell


@kernel
def span_end(state: Record, blocks: Records, first: int) -> int:
    """One past the last block of the span that begins at `first`, or `first` if none does."""
    table, end = blocks[first].block_table, first
    if first == 0 or blocks[first - 1].block_table != table:
        while end < state.block_count and blocks[end].block_table == table:
            end += 1
    return end


@kernel
def convolve(op: Record, state: Record, block: Record, group: int) -> None:
    first, channels = group * op.group, op.outputs
    width, ring = min(op.group, channels - first), _cell(state, block, op.first_cell + group)
    newest = floats(op.filters) + ((op.taps - 1) * padded(channels) + first)
    for offset in range(block.rows):
        row, position = block.first_row + offset, block.position + offset
        source = floats(op.source) + (row * op.source_stride + first)
        target = floats(op.target) + (row * op.target_stride + first)
        for start in range(0, width, LANES):
            store(
                target + start, load(floats(op.bias) + (first + start)) if op.bias else splat(0.0)
            )
        for back in range(min(op.taps - 1, position), 0, -1):
            past = ring + (position - back) % op.ring * op.group
            weights = newest + -back * padded(channels)
            for start in range(0, width, LANES):
                total = multiply_add(
                    load(past + start), load(weights + start), load(target + start)
                )
                store(target + start, total)
        present = ring + position % op.ring * op.group
        for start in range(0, width, LANES):
            x = load(source + start)
            if op.gated:
                x = x * load(source + (2 * channels + start))
            store(present + start, x)
            y = multiply_add(x, load(newest + start), load(target + start))
            store(target + start, y * load(source + (channels + start)) if op.gated else silu(y))


@inlined
def _squares(row: Pointer, size: int) -> float:
    total = splat(0.0)
    for start in range(0, size, LANES):
        total = multiply_add(load(row + start), load(row + start), total)
    return lane_sum(total)


@kernel
def _find_factors(op: Record, block: Record, head: int, queries: Pointer, factors: Pointer) -> None:
    """Queries and keys stay as they are, and the scales that would norm them are applied later."""
    for offset in range(block.rows):
        query = queries + offset * op.source_stride
        controls = floats(op.factors) + (
            (block.first_row + offset) * op.factors_stride + op.outputs
        )
        factors[STRENGTH + offset] = controls[head]
        factors[DECAY + offset] = controls[op.heads + head]
        factors[QUERY_SCALE + offset] = _squares(query, op.key_size)
        factors[KEY_SCALE + offset] = _squares(query + op.key_heads * op.key_size, op.key_size)
    steps = softplus(load(factors + DECAY) + floats(op.bias)[head])
    store(factors + DECAY, exp(steps * -floats(op.rates)[head]))
    store(factors + STRENGTH, sigmoid(load(factors + STRENGTH)))
    store(factors + KEY_SCALE, 1.0 / square_root(load(factors + KEY_SCALE) + L2_EPSILON))
    lengths = square_root(load(factors + QUERY_SCALE) + L2_EPSILON)
    store(factors + QUERY_SCALE, 1 / math.sqrt(op.key_size) / lengths)


@inlined
def _add_line(sums: Pair, line: Pointer, factor: float) -> Pair:
    low = multiply_add(load(line), factor, sums[0])
    return low, multiply_add(load(line + LANES), factor, sums[1])


@inlined
def _recall(strip: Pointer, key: Pointer, size: int) -> Pair:
    """The key times the strip. Several sums are kept, so that none waits for the one before."""
    a = b = c = d = splat(0.0), splat(0.0)
    for start in range(0, size, 4):
        lines = strip + start * STRIP
        a = _add_line(a, lines, key[start])
        b = _add_line(b, lines + STRIP, key[start + 1])
        c = _add_line(c, lines + 2 * STRIP, key[start + 2])
        d = _add_line(d, lines + 3 * STRIP, key[start + 3])
    return (a[0] + b[0]) + (c[0] + d[0]), (a[1] + b[1]) + (c[1] + d[1])


@inlined
def _revise(
    sums: Pair, line: Pointer, decay: float, key: float, change: Pair, query: float
) -> Pair:
    low = multiply_add(change[0], key, load(line) * decay)
    high = multiply_add(change[1], key, load(line + LANES) * decay)
    store(line, low)
    store(line + LANES, high)
    return multiply_add(low, query, sums[0]), multiply_add(high, query, sums[1])


@inlined
def _learn(
    strip: Pointer,
    decay: float,
    key: Pointer,
    change: Pair,
    query: Pointer,
    size: int,
    ahead: Pointer,
    fetch: bool,
) -> Pair:
    """Decay the strip and add the key times `change`. Returns the query times the new strip.

    Memory would be idle meanwhile, so this may `fetch` the strip `ahead`.
    """
    a = b = splat(0.0), splat(0.0)
    for start in range(0, size, 2):
        lines = strip + start * STRIP
        if fetch:
            for part in range(4):
                prefetch(ahead + (start * STRIP + part * LANES))
        a = _revise(a, lines, decay, key[start], change, query[start])
        b = _revise(b, lines + STRIP, decay, key[start + 1], change, query[start + 1])
    return a[0] + b[0], a[1] + b[1]


@kernel
def recur(
    op: Record, state: Record, block: Record, following: Record, head: int, scratch: int
) -> None:
    """The gated delta rule. A strip stays in the nearest cache for all of the block's rows.

    `following` is the block that the thread is likely to take next.
    """
    size, value_size, factors = op.key_size, op.outputs // op.heads, floats(scratch)
    strips, key_width = value_size // STRIP, op.key_heads * size
    source = floats(op.source) + block.first_row * op.source_stride
    target = floats(op.target) + (block.first_row * op.target_stride + head * value_size)
    queries = source + head // (op.heads // op.key_heads) * size
    values = source + (2 * key_width + head * value_size)
    first = op.first_cell + head * strips
    _find_factors(op, block, head, queries, factors)
    for index in range(strips):
        strip = _cell(state, block, first + index)
        ahead = (
            _cell(state, block, first + index + 1)
            if index + 1 < strips
            else _cell(state, following, first)
        )
        if block.position == 0:
            for start in range(0, size * STRIP, LANES):
                store(strip + start, splat(0.0))
        for offset in range(block.rows):
            query = queries + offset * op.source_stride
            key, value = query + key_width, values + (offset * op.source_stride + index * STRIP)
            decay, scale = factors[DECAY + offset], factors[KEY_SCALE + offset]
            faded, strength = decay * scale, factors[STRENGTH + offset] * scale
            low, high = _recall(strip, key, size)
            low, high = load(value) - low * faded, load(value + LANES) - high * faded
            change = low * strength, high * strength
            low, high = _learn(strip, decay, key, change, query, size, ahead, offset == 0)
            mixed = target + (offset * op.target_stride + index * STRIP)
            store(mixed, low * factors[QUERY_SCALE + offset])
            store(mixed + LANES, high * factors[QUERY_SCALE + offset])
    for offset in range(block.rows):
        own = target + offset * op.target_stride
        gates = floats(op.factors) + (
            (block.first_row + offset) * op.factors_stride + head * value_size
        )
        normalize(op, own, value_size, own)
        for start in range(0, value_size, LANES):
            store(own + start, load(own + start) * silu(load(gates + start)))
