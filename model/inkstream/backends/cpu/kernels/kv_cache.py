"""The KV cache's layout: int16, with a scale for each position and head.

A page is the KV blocks of every layer and key head, end to end. A block's keys form a panel whose
outputs are the 16 positions, and its values form panels whose inputs are, so that both of
attention's products are integer products:

    key scales [16]    value scales [16]    keys [D x 16]    values [D / 16, 16 x 16]
"""

import math
from itertools import accumulate
from typing import NamedTuple

from inkstream.backends.cpu.formats.layout import LINE, PLANES, TILE, element_of, place_in_panel
from inkstream.backends.cpu.formats.quantize import LARGEST_ELEMENT, LARGEST_NORM, quantize
from inkstream.backends.cpu.kernels.rowwise import inverse_deviation, normalize
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel, shared
from inkstream.backends.cpu.simd.maths import scalar_log
from inkstream.backends.cpu.simd.pointers import (
    CACHE_LINE,
    Pointer,
    floats,
    int8s,
    int16s,
    int32s,
    prefetch,
)
from inkstream.backends.cpu.simd.vectors import LANES, padded
from inkstream.backends.interface import PAGE_SIZE
from inkstream.spec import ModelSpec

assert PAGE_SIZE == LANES

SCALE_BYTES = 2 * 4 * PAGE_SIZE
KEYS, VALUES = range(2)
"""The halves of a KV block."""
STREAMS = 8


class KvHead(NamedTuple):
    """A sequence's KV blocks for one key head of one layer."""

    block_table: Pointer
    first: int  # the address of the block in page 0 of the pool
    page_bytes: int
    size: int  # D, padded to whole vectors


@shared
def kv_block_bytes(head_size: int) -> int:
    return SCALE_BYTES + 2 * 2 * PAGE_SIZE * padded(head_size)


def layer_offsets(spec: ModelSpec) -> list[int]:
    """The byte at which each layer begins in a page, and last where they all end."""
    return [0, *accumulate(heads * kv_block_bytes(size) for heads, size in spec.kv_shapes)]


@inlined
def kv_head_of(op: Record, state: Record, block: Record, head: int, first_page: int) -> KvHead:
    table = int32s(state.block_tables) + (block.block_table + first_page)
    first = state.kv + op.kv_offset + head * kv_block_bytes(op.head_size)
    return KvHead(table, first, state.page_bytes, padded(op.head_size))


@inlined
def _address(kv: KvHead, page: int) -> int:
    return int(kv.first + kv.block_table[page] * kv.page_bytes)


@inlined
def key_scales(kv: KvHead, page: int) -> Pointer:
    return floats(_address(kv, page))


@inlined
def value_scales(kv: KvHead, page: int) -> Pointer:
    return key_scales(kv, page) + PAGE_SIZE


@inlined
def key_panel(kv: KvHead, page: int) -> Pointer:
    return int16s(_address(kv, page) + SCALE_BYTES)


@inlined
def key_plane(kv: KvHead) -> int:
    return PAGE_SIZE * kv.size // PLANES


@inlined
def value_panel(kv: KvHead, page: int, column: int) -> Pointer:
    """The panel that holds `column`. Each of its planes is one line."""
    return key_panel(kv, page) + PAGE_SIZE * (kv.size + column // LANES * LANES)


@inlined
def fetch_ahead(kv: KvHead, page: int, pages: int, later_pages: int, half: int) -> None:
    """While one half of a block is read, prefetch a slice of each of the next few that will be.

    Memory serves several streams much faster than one. After the last page comes the first page's
    other half, and after that the `later_pages` or else the next head.
    """
    slice_bytes, address = 2 * PAGE_SIZE * kv.size // STREAMS, 0
    for part in range(STREAMS - 1, -1, -1):
        page += 1
        if page == pages:
            page, half = 0, half + 1
        if half > VALUES and later_pages:
            address = _address(kv, pages + min(page, later_pages - 1))
        else:
            address = _address(kv, page) + (half >> 1) * kv_block_bytes(kv.size)
        start = address + SCALE_BYTES + ((half & 1) * STREAMS + part) * slice_bytes
        for offset in range(0, slice_bytes, CACHE_LINE):
            prefetch(int8s(start + offset))
    prefetch(int8s(address))
    prefetch(int8s(address + CACHE_LINE))


@inlined
def share_of_block(kv: KvHead, share: int, shares: int) -> range:
    """The cache lines in one of so many equal shares."""
    lines = kv_block_bytes(kv.size) // CACHE_LINE
    return range(lines * share // shares, lines * (share + 1) // shares)


@inlined
def fetch_lines(kv: KvHead, page: int, lines: range) -> None:
    block = _address(kv, page)
    for line in lines:
        prefetch(int8s(block + line * CACHE_LINE))


@kernel
def quantize_head(
    op: Record, block: Record, head: Pointer, position: int, work: Pointer, target: Pointer
) -> float:
    """Apply the norm and RoPE to a query or a key, quantize it, and return its scale."""
    size, half = op.head_size, op.rope_width // 2
    if op.norm_weight:
        normalize(op, head, size, work)
        head = work
    if op.position_table:
        rotation = floats(op.position_table) + (block.rope_offset + position) * op.rope_width
        rotated = work + padded(size)
        for low in range(half):
            cos, sin = rotation[low], rotation[half + low]
            rotated[low] = head[low] * cos - head[half + low] * sin
            rotated[half + low] = head[half + low] * cos + head[low] * sin
        for still in range(op.rope_width, size):
            rotated[still] = head[still]
        head = rotated
    scale = quantize(head, size, target, LARGEST_NORM, LARGEST_ELEMENT)
    if op.query_growth:
        scale *= 1 + op.query_growth * scalar_log(1.0 + position // op.original_context)
    return scale


@kernel
def store_keys_and_values(
    op: Record, state: Record, block: Record, head: int, scratch: int
) -> None:
    kv = kv_head_of(op, state, block, head, 0)
    integers, work = int16s(scratch), floats(scratch) + TILE * kv.size
    for offset in range(block.rows):
        position = block.position + offset
        page, slot = divmod(position, PAGE_SIZE)
        if offset == 0 or slot == 0:
            for line in range(0, kv_block_bytes(kv.size), CACHE_LINE):
                prefetch(int8s(_address(kv, page) + line))
        qkv = floats(op.source) + (block.first_row + offset) * op.source_stride
        key = qkv + (op.heads + head) * op.head_size
        key_scales(kv, page)[slot] = quantize_head(op, block, key, position, work, integers)
        place_in_panel(integers, kv.size, key_panel(kv, page), key_plane(kv), slot)
        value = key + op.key_heads * op.head_size
        value_scales(kv, page)[slot] = quantize(
            value, op.head_size, integers, math.inf, LARGEST_ELEMENT
        )
        if op.value_norm:
            value_scales(kv, page)[slot] *= inverse_deviation(value, op.head_size, 0.0, op.epsilon)
        for first in range(0, kv.size, LANES):
            target = element_of(value_panel(kv, page, first), LINE, 0, slot)
            for lane in range(LANES):
                target[2 * lane] = integers[first * TILE + lane]
