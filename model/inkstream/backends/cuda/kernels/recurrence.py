"""The layers that carry a state from one position to the next, in float32.

Rows are of one span if they have the same block table, and the pages of the span's state are
listed just before that. Each position has the same arithmetic in a prompt as in decoding.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from inkstream import spec
from inkstream.backends.cuda.kernels.common import await_turn, jit, write

STRIP = tl.constexpr(spec.STRIP)
L2_EPSILON = tl.constexpr(spec.L2_EPSILON)
jit_for_any_layer: Callable[[Callable[..., object]], Any] = triton.jit(
    do_not_specialize=["first_cell"]
)


@jit_for_any_layer
def convolve(
    target: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pages: tl.tensor,
    first_cell: tl.tensor,
    taps: tl.constexpr,
    stride: tl.constexpr,
    channels: tl.constexpr,
    gated: tl.constexpr,
    ring: tl.constexpr,
    group: tl.constexpr,
    tile: tl.constexpr,
    cells: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """One row and group of channels. Inputs from before the span come from the ring."""
    await_turn(chained)
    row, lanes = tl.program_id(0), tl.arange(0, tile)
    if row >= tl.load(count):
        return
    columns = tl.program_id(1) * group + lanes
    inside = (lanes < group) & (columns < channels)
    position, table = tl.load(positions + row), tl.load(block_tables + row)
    past = _cell(pool, pages + table, first_cell + tl.program_id(1), cells) + lanes
    total = tl.full((tile,), 0.0, tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0)
    for tap in tl.static_range(taps):
        back = taps - 1 - tap
        if position >= back:
            if tl.load(block_tables + row - back, row >= back, -1) == table:
                x = _input(source + (row - back) * stride + columns, inside, channels, gated)
            else:
                x = tl.load(past + (position - back) % ring * group, inside, 0.0)
            total += x * tl.load(filters + tap * channels + columns, inside, 0.0)
    if gated:
        total *= tl.load(source + row * stride + channels + columns, inside, 0.0)
    else:
        total *= tl.sigmoid(total)
    write(target + row * channels + columns, total, inside, False)


@jit_for_any_layer
def remember(
    source: tl.tensor,
    count: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pages: tl.tensor,
    first_cell: tl.tensor,
    stride: tl.constexpr,
    channels: tl.constexpr,
    gated: tl.constexpr,
    ring: tl.constexpr,
    group: tl.constexpr,
    tile: tl.constexpr,
    cells: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """Once `convolve` has read the ring, put the last inputs of each span in it."""
    await_turn(chained)
    row, lanes, rows = tl.program_id(0), tl.arange(0, tile), tl.load(count)
    table = tl.load(block_tables + row)
    if (row >= rows) | (tl.load(block_tables + row + ring, row + ring < rows, -1) == table):
        return
    columns = tl.program_id(1) * group + lanes
    inside = (lanes < group) & (columns < channels)
    past = _cell(pool, pages + table, first_cell + tl.program_id(1), cells) + lanes
    fresh = _input(source + row * stride + columns, inside, channels, gated)
    tl.store(past + tl.load(positions + row) % ring * group, fresh, inside)


@jit_for_any_layer
def recur(
    target: tl.tensor,
    qkv: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    gain: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pages: tl.tensor,
    first_cell: tl.tensor,
    epsilon: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    key_tile: tl.constexpr,
    value_tile: tl.constexpr,
    cells: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """The gated delta rule. A span's first row takes one head through all of it, in registers."""
    await_turn(chained)
    row, head, rows = tl.program_id(0), tl.program_id(1), tl.load(count)
    table = tl.load(block_tables + row)
    if (row >= rows) | (tl.load(block_tables + row - 1, row > 0, -1) == table):
        return
    width: tl.constexpr = heads * value_size
    channels: tl.constexpr = 2 * key_heads * key_size + width
    lines, columns = tl.arange(0, key_tile)[:, None], tl.arange(0, value_tile)[None, :]
    is_key, is_value = lines < key_size, columns < value_size
    own = head * value_size + tl.minimum(columns, value_size - 1)
    slots = _cell(pool, pages + table, first_cell + own // STRIP, cells)
    slots += lines * STRIP + columns % STRIP
    kept_lines = tl.where(tl.load(positions + row) > 0, key_size, 0)
    memory = tl.load(slots, (lines < kept_lines) & is_value, 0.0)
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    gains = tl.load(gain + columns, is_value, 0.0)

    while tl.load(block_tables + row, row < rows, -1) == table:
        queries = qkv + row * channels + head // (heads // key_heads) * key_size + lines
        query = _unit(tl.load(queries, is_key, 0.0)) * key_size**-0.5
        key = _unit(tl.load(queries + key_heads * key_size, is_key, 0.0))
        value = tl.load(qkv + (row + 1) * channels - width + own, is_value, 0.0)
        gates = source + row * (channels + width + 2 * heads) + channels
        strength = tl.sigmoid(tl.load(gates + width + head))
        step = tl.load(gates + width + heads + head) + bias
        memory *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        memory += key * (strength * (value - tl.sum(memory * key, 0, keep_dims=True)))
        mixed = tl.sum(memory * query, 0, keep_dims=True)
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) / value_size + epsilon) * gains
        opening = tl.load(gates + own)
        write(target + row * width + own, mixed * opening * tl.sigmoid(opening), is_value, False)
        row += 1
    tl.store(slots, memory, is_key & is_value)


@jit
def _cell(pool: tl.tensor, table: tl.tensor, cell: tl.tensor, cells: tl.constexpr) -> tl.tensor:
    """`cells` is a state's pages, a page's cells, and the floats in a page and in a cell."""
    page = tl.load(table - cells[0] + cell // cells[1])
    return pool + page.to(tl.int64) * cells[2] + cell % cells[1] * cells[3]


@jit
def _input(
    source: tl.tensor, mask: tl.tensor, channels: tl.constexpr, gated: tl.constexpr
) -> tl.tensor:
    values = tl.load(source, mask, 0.0)
    if gated:
        values *= tl.load(source + 2 * channels, mask, 0.0)
    return values


@jit
def _unit(column: tl.tensor) -> tl.tensor:
    return column * tl.rsqrt(tl.sum(column * column, 0, keep_dims=True) + L2_EPSILON)
