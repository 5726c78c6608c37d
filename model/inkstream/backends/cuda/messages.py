"""What goes to the device in a step: one array of 32-bit words.

A graph fixes the addresses and the grids of its kernels. So each bucket has its own layout of the
same array, and kernels read from it how many rows are real and leave the others alone.
"""

from functools import cache
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkstream.backends.interface import PAGE_SIZE, Span
from inkstream.backends.packed_draws import DRAW_FIELDS

Part = TypeVar("Part")

FEWEST_ROWS = 16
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
    block_count: Part
    draw_count: Part
    extras_address: Part
    tokens: Part
    positions: Part
    block_tables: Part
    """For each row, where its sequence's block table begins in `pages`, after its state's."""
    block_starts: Part
    """Rows from one of these up to the next are of one span, and attend together."""
    draws: Part
    pages: Part


@cache
def layout(rows: int) -> Inputs[slice]:
    # Triton compiles a kernel anew for an address that does not divide by 16 bytes.
    sizes = [4, 4, 4, 4, rows, rows, rows, rows + 4, rows * len(DRAW_FIELDS)]
    bounds = [0, *accumulate(sizes), None]
    return Inputs(*(slice(start, stop) for start, stop in pairwise(bounds)))


def bucket_of(rows: int, positions: int) -> Bucket:
    return Bucket(max(FEWEST_ROWS, 1 << (rows - 1).bit_length()), positions > SEGMENT)


def all_buckets(max_rows: int, context: int) -> list[Bucket]:
    return sorted({bucket_of(rows + 1, end) for rows in range(max_rows) for end in (1, context)})


def pack_inputs(
    spans: list[Span], block_rows: int, draws: bytearray, extras_address: int
) -> tuple[Bucket, Tensor]:
    tokens: list[int] = []
    positions: list[int] = []
    block_tables: list[int] = []
    block_starts: list[int] = []
    pages: list[int] = []
    for own_tokens, start, own_pages, state in spans:
        row, length = len(tokens), len(own_tokens)
        pages += state
        tokens += own_tokens
        positions += range(start, start + length)
        block_tables += [len(pages)] * length
        # No block crosses a page's end: a later row's NaN would spoil a page that others share.
        block_starts += [
            row + offset
            for offset in range(length)
            if offset == 0 or (start + offset) % PAGE_SIZE % block_rows == 0
        ]
        pages += own_pages

    bucket = bucket_of(len(tokens), max(positions) + 1)
    places = layout(bucket.rows)
    contents: Inputs[list[int] | NDArray[np.int32]] = Inputs(
        row_count=[len(tokens)],
        block_count=[len(block_starts)],
        draw_count=[len(draws) // (4 * len(DRAW_FIELDS))],
        extras_address=np.array([extras_address], np.uint64).view(np.int32),
        tokens=tokens,
        positions=positions,
        block_tables=block_tables,
        block_starts=[*block_starts, len(tokens)],
        draws=np.frombuffer(draws, np.int32),
        pages=pages,
    )
    words = np.zeros(places.pages.start + len(pages), np.int32)
    for place, content in zip(places, contents, strict=True):
        words[place.start : place.start + len(content)] = content
    return bucket, torch.from_numpy(words)
