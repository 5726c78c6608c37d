"""Attention over pages, with one arithmetic for prefill and decoding.

Keys and values are int16 with a scale for each position and head, and are always read back from
the pages. One head's part of a page is called a leaf:

    keys [D x 16]    values [16, D]    key scales [16]    value scales [16]

Its keys form a panel, so scores are exact integer products. Values are summed in float32 in order
of position, where a hidden position adds an exact zero.
"""

import math

from numba.extending import register_jitable

from inkstream.backends.cpu.compiler import inlined, kernel
from inkstream.backends.cpu.maths import exp
from inkstream.backends.cpu.memory import Pointer, floats, int16s, int32s
from inkstream.backends.cpu.products import (
    LARGEST_NORM,
    LINE,
    PLANES,
    TILE,
    place_in_panel,
    quantize,
    row_product,
    tile_product,
)
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.rows import normalize
from inkstream.backends.cpu.vectors import (
    LANES,
    Vector,
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    multiply_add,
    padded,
    splat,
    store,
    to_floats,
)
from inkstream.backends.interface import PAGE_SIZE

assert PAGE_SIZE == LANES


@register_jitable  # type: ignore[untyped-decorator]
def leaf_bytes(head_size: int) -> int:
    return 2 * PAGE_SIZE * (2 * int(padded(head_size)) + 4)


def scratch_bytes(head_size: int, context: int) -> int:
    """What one thread needs for `attend`."""
    return 4 * TILE * int(padded(context) + 3 * padded(head_size) + 2 * LANES)


@inlined
def _leaf(op: Record, state: Record, block: Record, head: int, page_index: int) -> int:
    page = int32s(state.pages)[block.page_table + page_index]
    index = (page * state.layers + op.layer) * state.key_heads + head
    return int(state.kv + index * leaf_bytes(state.head_size))


@inlined
def _values(leaf: int, size: int) -> Pointer:
    return int16s(leaf) + PAGE_SIZE * size


@inlined
def _key_scales(leaf: int, size: int) -> Pointer:
    return floats(leaf) + PAGE_SIZE * size


@inlined
def _value_scales(leaf: int, size: int) -> Pointer:
    return _key_scales(leaf, size) + PAGE_SIZE


@kernel
def _quantize_head(
    op: Record, state: Record, head: Pointer, position: int, work: Pointer, target: Pointer
) -> float:
    """Norm, rotate and quantize a query or a key, and return its scale."""
    size, half = state.head_size, state.head_size // 2
    if op.norm_weight:
        normalize(op, state, head, size, work)
        head = work
    if op.position_table:
        rotation = floats(op.position_table) + position * size
        turned = work + padded(size)
        for low in range(half):
            cos, sin = rotation[low], rotation[half + low]
            turned[low] = head[low] * cos - head[half + low] * sin
            turned[half + low] = head[half + low] * cos + head[low] * sin
        head = turned
    return quantize(head, size, target, LARGEST_NORM)


@kernel
def store_keys_and_values(
    op: Record, state: Record, block: Record, head: int, scratch: int
) -> None:
    size = padded(state.head_size)
    key, work = int16s(scratch), floats(scratch) + size
    for offset in range(block.rows):
        position = block.position + offset
        leaf, slot = _leaf(op, state, block, head, position // PAGE_SIZE), position % PAGE_SIZE
        qkv = floats(op.source) + (block.first_row + offset) * op.source_stride
        source = qkv + (state.heads + head) * state.head_size
        _key_scales(leaf, size)[slot] = _quantize_head(op, state, source, position, work, key)
        place_in_panel(key, size, int16s(leaf), PAGE_SIZE * size // PLANES, slot)
        source = source + state.key_heads * state.head_size
        value = _values(leaf, size) + slot * size
        _value_scales(leaf, size)[slot] = quantize(source, state.head_size, value, math.inf)


@kernel
def _score(
    op: Record,
    state: Record,
    block: Record,
    head: int,
    queries: Pointer,
    count: int,
    scores: Pointer,
    pages: int,
) -> None:
    """Scores [count, pages x 16], short of each query's own scale."""
    size, length = padded(state.head_size), pages * PAGE_SIZE
    plane = PAGE_SIZE * size // PLANES
    for page in range(pages):
        leaf = _leaf(op, state, block, head, page)
        target, scales = scores + page * PAGE_SIZE, load(_key_scales(leaf, size))
        if count == 1:
            store(target, to_floats(row_product(queries, size, int16s(leaf), plane)) * scales)
        else:
            ahead = int16s(_leaf(op, state, block, head, min(page + 1, pages - 1)))
            sums = tile_product(queries, size, int16s(leaf), plane, ahead, LINE)
            store(target, to_floats(sums[0]) * scales)
            store(target + length, to_floats(sums[1]) * scales)
            store(target + 2 * length, to_floats(sums[2]) * scales)
            store(target + 3 * length, to_floats(sums[3]) * scales)


@kernel
def _weigh(
    op: Record,
    state: Record,
    block: Record,
    head: int,
    scores: Pointer,
    scale: float,
    visible: int,
    pages: int,
) -> float:
    """Turn one query's scores into the weights of the stored values, and return their divisor."""
    peaks, total = splat(-math.inf), splat(0.0)
    for start in range(0, visible, LANES):
        peaks = maximum(load_some(scores + start, visible - start, -math.inf), peaks)
    peak = lane_max(peaks)
    for page in range(pages):
        start = page * PAGE_SIZE
        weights = exp((load_some(scores + start, visible - start, -math.inf) - peak) * scale)
        total += weights
        scales = _value_scales(_leaf(op, state, block, head, page), padded(state.head_size))
        store(scores + start, weights * load_some(scales, visible - start, 0.0))
    return lane_sum(total)


@inlined
def _mix(
    op: Record,
    state: Record,
    block: Record,
    head: int,
    weights: Pointer,
    weight_step: int,
    column: int,
    column_step: int,
    pages: int,
) -> tuple[Vector, Vector, Vector, Vector]:
    """Four weighted sums of 16 columns of values: the nth starts n steps into each."""
    size = padded(state.head_size)
    first = second = third = fourth = splat(0.0)
    for page in range(pages):
        values = _values(_leaf(op, state, block, head, page), size) + column
        for slot in range(PAGE_SIZE):
            weight, value = weights + (page * PAGE_SIZE + slot), values + slot * size
            first = _add_weighted(first, weight, value)
            second = _add_weighted(second, weight + weight_step, value + column_step)
            third = _add_weighted(third, weight + 2 * weight_step, value + 2 * column_step)
            fourth = _add_weighted(fourth, weight + 3 * weight_step, value + 3 * column_step)
    return first, second, third, fourth


@inlined
def _add_weighted(total: Vector, weight: Pointer, value: Pointer) -> Vector:
    return multiply_add(weight[0], to_floats(load(value)), total)


@inlined
def _store_four(target: Pointer, step: int, sums: tuple[Vector, Vector, Vector, Vector]) -> None:
    store(target, sums[0])
    store(target + step, sums[1])
    store(target + 2 * step, sums[2])
    store(target + 3 * step, sums[3])


@kernel
def attend(op: Record, state: Record, block: Record, head: int, scratch: int) -> None:
    """All of a block's queries that share one key head, four at a time."""
    size, group = padded(state.head_size), state.heads // state.key_heads
    queries = int16s(scratch)  # [TILE, size]
    work = floats(scratch) + TILE * size // 2
    scales = work + 2 * size
    mixed = scales + LANES  # [TILE, size], with room for a tile to overshoot
    scores = mixed + TILE * (size + LANES)
    for first in range(0, block.rows * group, TILE):
        count = min(TILE, block.rows * group - first)
        pages = (block.position + (first + count - 1) // group) // PAGE_SIZE + 1
        length = pages * PAGE_SIZE
        for query in range(count):
            offset, member = divmod(first + query, group)
            source = floats(op.source) + (block.first_row + offset) * op.source_stride
            source = source + (head * group + member) * state.head_size
            target = queries + query * size
            scales[query] = _quantize_head(op, state, source, block.position + offset, work, target)
        _score(op, state, block, head, queries, count, scores, pages)
        for query in range(count):
            visible = block.position + (first + query) // group + 1
            own_scores, scale = scores + query * length, scales[query] * op.scale
            scales[query] = 1 / _weigh(op, state, block, head, own_scores, scale, visible, pages)
        if count == 1:
            for column in range(0, size, TILE * LANES):
                sums = _mix(op, state, block, head, scores, 0, column, LANES, pages)
                _store_four(mixed + column, LANES, sums)
        else:
            for column in range(0, size, LANES):
                sums = _mix(op, state, block, head, scores, length, column, 0, pages)
                _store_four(mixed + column, size, sums)
        for query in range(count):
            offset, member = divmod(first + query, group)
            target = floats(op.target) + (block.first_row + offset) * op.target_stride
            target = target + (head * group + member) * state.head_size
            source, scale = mixed + query * size, scales[query]
            for column in range(state.head_size):
                result = source[column] * scale
                target[column] = target[column] + result if op.accumulate else result
