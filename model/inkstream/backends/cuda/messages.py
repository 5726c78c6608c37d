"""What goes to the device in a step: an array of 32-bit words for the pass, then the draws.

A graph fixes the addresses and the grids of its kernels. So each bucket has its own layout of the
same array, and kernels read from it how many rows are real and leave the others alone.
"""

from array import array
from functools import cache
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkstream.backends.interface import Span

Part = TypeVar("Part")

HEAD_WORDS = 4
"""Before the draws' records comes the address of their extras."""
FEWEST_ROWS = 16
FEWEST_FOR_LARGE_BLOCKS = 64
"""A bucket of fewer rows has only small blocks, which saves a launch in each layer."""
SEGMENT = 256
"""Attention over more positions than this is shared between programs, and then merged."""


class Bucket(NamedTuple):
    """The steps that one graph can run."""

    rows: int
    long: bool
    """Whether a row may be past the first segment."""


class Inputs(NamedTuple, Generic[Part]):
    """The parts of the array that goes to the device."""

    row_count: Part
    small_block_count: Part
    large_block_count: Part
    draw_count: Part
    tokens: Part
    positions: Part
    rope_rows: Part
    """For each row, its row of RoPE's table."""
    stops: Part
    """For each row, the position at which its span ends."""
    block_tables: Part
    """For each row, where its sequence's block table begins in `pages`, after its state's."""
    small_blocks: Part
    large_blocks: Part
    """The first row of each block. Its rows are of one span, and attend together."""
    drawn_rows: Part
    pages: Part


@cache
def layout(rows: int) -> Inputs[slice]:
    # Triton compiles a kernel anew for an address that does not divide by 16 bytes.
    sizes = [4 if name.endswith("_count") else rows for name in Inputs._fields[:-1]]
    bounds = [0, *accumulate(sizes), None]
    return Inputs(*(slice(start, stop) for start, stop in pairwise(bounds)))


def bucket_of(rows: int, positions: int) -> Bucket:
    return Bucket(max(FEWEST_ROWS, 1 << (rows - 1).bit_length()), positions > SEGMENT)


def all_buckets(max_rows: int, context: int) -> list[Bucket]:
    return sorted({bucket_of(rows + 1, end) for rows in range(max_rows) for end in (1, context)})


def pack_inputs(
    spans: list[Span], drawn_rows: list[int], block_rows: tuple[int, int]
) -> tuple[Bucket, Tensor]:
    """`block_rows` is the most rows in a small block, and in a large one."""
    tokens: list[int] = []
    pages, table_starts = array("i"), []
    for span in spans:
        tokens += span.tokens
        if span.state:
            pages.extend(span.state)
        table_starts.append(len(pages))
        pages.extend(span.pages)  # one copy of memory, as a sequence keeps its table in an array

    starts = np.array([span.start for span in spans])
    rope_offsets = np.array([span.rope_offset for span in spans])
    lengths = np.array([len(span.tokens) for span in spans])
    span_of = np.arange(len(spans)).repeat(lengths)
    offsets = np.arange(len(span_of)) - (lengths.cumsum() - lengths)[span_of]
    stops = lengths + starts
    bucket = bucket_of(len(span_of), int(stops.max()))
    small, large = block_rows
    is_prompt = (lengths > small)[span_of] & (bucket.rows >= FEWEST_FOR_LARGE_BLOCKS)
    (small_blocks,) = (~is_prompt & (offsets % small == 0)).nonzero()
    (large_blocks,) = (is_prompt & (offsets % large == 0)).nonzero()

    contents: Inputs[list[int] | NDArray[np.integer]] = Inputs(
        row_count=[len(span_of)],
        small_block_count=[len(small_blocks)],
        large_block_count=[len(large_blocks)],
        draw_count=[len(drawn_rows)],
        tokens=tokens,
        positions=starts[span_of] + offsets,
        rope_rows=(starts + rope_offsets)[span_of] + offsets,
        stops=stops[span_of],
        block_tables=np.array(table_starts)[span_of],
        small_blocks=small_blocks,
        large_blocks=large_blocks,
        drawn_rows=drawn_rows,
        pages=np.frombuffer(pages, np.int32),
    )
    places = layout(bucket.rows)
    words = np.zeros(places.pages.start + len(pages), np.int32)
    for place, content in zip(places, contents, strict=True):
        words[place.start : place.start + len(content)] = content
    return bucket, torch.from_numpy(words)


def pack_records(records: bytearray, extras_address: int) -> Tensor:
    head = bytearray(extras_address.to_bytes(4 * HEAD_WORDS, "little"))
    return torch.frombuffer(head + records, dtype=torch.int32)
