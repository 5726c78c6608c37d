"""Keys and values in the pages: int16, with a scale for each position and head.

One head's part of one layer of a page is a leaf. Its keys form a panel whose outputs are the 16
positions, and its values form panels whose inputs are, so that both of attention's products are
integer products:

    key scales [16]    value scales [16]    keys [D x 16]    values [D / 16, 16 x 16]
"""

import math
from itertools import accumulate
from typing import NamedTuple

from inkstream.backends.cpu.formats.panels import LINE, PLANES, TILE, element_of, place_in_panel
from inkstream.backends.cpu.formats.quantize import LARGEST_ELEMENT, LARGEST_NORM, quantize
from inkstream.backends.cpu.kernels.rowwise import normalize
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel, shared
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
"""The halves of a leaf."""
STREAMS = 8


class Leaves(NamedTuple):
    """One head of one layer of one sequence."""

    page_table: Pointer
    first: int
    """The address of the leaf in page 0 of the pool."""
    page_bytes: int
    size: int
    """D, padded to whole vectors."""


@shared
def leaf_bytes(head_size: int) -> int:
    return SCALE_BYTES + 2 * 2 * PAGE_SIZE * padded(head_size)


def layer_offsets(spec: ModelSpec) -> list[int]:
    """The byte at which each layer begins in a page, and last the size of a page."""
    sizes = (layer.mixer.key_heads * leaf_bytes(layer.mixer.head_size) for layer in spec.layers)
    return [0, *accumulate(sizes)]


@inlined
def leaves_of(op: Record, state: Record, block: Record, head: int) -> Leaves:
    table = int32s(state.pages) + block.page_table
    first = state.kv + op.kv_offset + head * leaf_bytes(op.head_size)
    return Leaves(table, first, state.page_bytes, padded(op.head_size))


@inlined
def _address(leaves: Leaves, page: int) -> int:
    return int(leaves.first + leaves.page_table[page] * leaves.page_bytes)


@inlined
def key_scales(leaves: Leaves, page: int) -> Pointer:
    return floats(_address(leaves, page))


@inlined
def value_scales(leaves: Leaves, page: int) -> Pointer:
    return key_scales(leaves, page) + PAGE_SIZE


@inlined
def key_panel(leaves: Leaves, page: int) -> Pointer:
    return int16s(_address(leaves, page) + SCALE_BYTES)


@inlined
def key_plane(leaves: Leaves) -> int:
    return PAGE_SIZE * leaves.size // PLANES


@inlined
def value_panel(leaves: Leaves, page: int, column: int) -> Pointer:
    """The panel that holds `column`. Each of its planes is one line."""
    return key_panel(leaves, page) + PAGE_SIZE * (leaves.size + column // LANES * LANES)


@inlined
def fetch_ahead(leaves: Leaves, page: int, pages: int, half: int) -> None:
    """While one half of a leaf is read, prefetch a slice of each of the next few that will be.

    Memory serves several streams much faster than one. After the last page comes the first page's
    other half, and after that the next head.
    """
    slice_bytes, leaf = 2 * PAGE_SIZE * leaves.size // STREAMS, 0
    for part in range(STREAMS - 1, -1, -1):
        page += 1
        if page == pages:
            page, half = 0, half + 1
        leaf = _address(leaves, page) + (half >> 1) * leaf_bytes(leaves.size)
        start = leaf + SCALE_BYTES + ((half & 1) * STREAMS + part) * slice_bytes
        for offset in range(0, slice_bytes, CACHE_LINE):
            prefetch(int8s(start + offset))
    prefetch(int8s(leaf))
    prefetch(int8s(leaf + CACHE_LINE))


@inlined
def fetch_again(panel: Pointer, width: int) -> None:
    """Prefetch keys or values that were read a moment ago. A long context outgrows near caches."""
    for start in range(0, PAGE_SIZE * width, LINE):
        prefetch(panel + start)


@kernel
def quantize_head(
    op: Record, head: Pointer, position: int, work: Pointer, target: Pointer
) -> float:
    """Norm, rotate and quantize a query or a key, and return its scale. `work` is [2, D]."""
    size, half = op.head_size, op.head_size // 2
    if op.norm_weight:
        normalize(op, head, size, work)
        head = work
    if op.position_table:
        rotation = floats(op.position_table) + position * size
        turned = work + padded(size)
        for low in range(half):
            cos, sin = rotation[low], rotation[half + low]
            turned[low] = head[low] * cos - head[half + low] * sin
            turned[half + low] = head[half + low] * cos + head[low] * sin
        head = turned
    return quantize(head, size, target, LARGEST_NORM, LARGEST_ELEMENT)


@kernel
def store_keys_and_values(
    op: Record, state: Record, block: Record, head: int, scratch: int
) -> None:
    leaves = leaves_of(op, state, block, head)
    integers, work = int16s(scratch), floats(scratch) + TILE * leaves.size
    for offset in range(block.rows):
        position = block.position + offset
        page, slot = divmod(position, PAGE_SIZE)
        if offset == 0 or slot == 0:
            for line in range(0, leaf_bytes(leaves.size), CACHE_LINE):
                prefetch(int8s(_address(leaves, page) + line))
        qkv = floats(op.source) + (block.first_row + offset) * op.source_stride
        key = qkv + (op.heads + head) * op.head_size
        key_scales(leaves, page)[slot] = quantize_head(op, key, position, work, integers)
        place_in_panel(integers, leaves.size, key_panel(leaves, page), key_plane(leaves), slot)
        value = key + op.key_heads * op.head_size
        value_scales(leaves, page)[slot] = quantize(
            value, op.head_size, integers, math.inf, LARGEST_ELEMENT
        )
        for first in range(0, leaves.size, LANES):
            target = element_of(value_panel(leaves, page, first), LINE, 0, slot)
            for lane in range(LANES):
                target[2 * lane] = integers[first * TILE + lane]
