"""What crosses the bus in a step: one array of 32-bit words each way.

A graph fixes the addresses and the grids of its kernels. So each bucket has its own layout of the
same array, and kernels read from it how many rows are real and leave the others alone.
"""

import math
import struct
from functools import cache
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkstream.backends.interface import Span, Step
from inkstream.options import MAX_LOGPROBS
from inkstream.sampling.draw import Drawn

Part = TypeVar("Part")

FEWEST_ROWS = 16
SEGMENT = 256
"""Attention over more positions than this is shared between programs, and then merged."""

DRAW_FIELDS = {
    "row": "i",
    "vocabulary": "i",
    "top_k": "i",
    "key_high": "I",
    "key_low": "I",
    "logprobs": "i",
    "forced": "i",
    "adjustments": "i",
    "adjustment_count": "i",
    "mask": "i",
    "temperature": "f",
    "top_p": "f",
    "log_min_p": "f",
}
"""A `Draw` as words, with -1 for None. `adjustments` and `mask` are offsets into the extras."""
_DRAW = struct.Struct("".join(DRAW_FIELDS.values()))

RESULT_WORDS = 2 + 2 * MAX_LOGPROBS
"""Pairs of an id and its log-probability: the drawn token's, and then the alternatives'."""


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
    page_tables: Part
    """For each row, where its sequence's list begins in `pages`."""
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


def pack_draws(step: Step) -> tuple[bytearray, bytearray]:
    """The draws' records, and their extras: the tables and masks, whose size has no bound."""
    records, extras = bytearray(), bytearray()
    for row, draw in zip(step.drawn_rows, step.draws, strict=True):
        adjustments = mask = -1
        if draw.adjustments is not None:
            adjustments = len(extras) // 4
            extras += draw.adjustments.tobytes()
        if draw.mask is not None:
            mask = len(extras) // 4
            extras += draw.mask.tobytes()
        records += _DRAW.pack(
            row,
            draw.vocabulary,
            draw.top_k,
            *divmod(draw.key, 2**32),
            -1 if draw.logprobs is None else min(draw.logprobs, draw.vocabulary),
            -1 if draw.forced is None else draw.forced,
            adjustments,
            0 if draw.adjustments is None else len(draw.adjustments),
            mask,
            draw.temperature,
            draw.top_p,
            math.log(draw.min_p) if draw.min_p else -math.inf,
        )
    return records, extras


def pack_inputs(
    spans: list[Span], block_rows: int, draws: bytearray, extras_address: int
) -> tuple[Bucket, Tensor]:
    tokens: list[int] = []
    positions: list[int] = []
    page_tables: list[int] = []
    block_starts: list[int] = []
    pages: list[int] = []
    for own_tokens, start, own_pages in spans:
        row, length = len(tokens), len(own_tokens)
        tokens += own_tokens
        positions += range(start, start + length)
        page_tables += [len(pages)] * length
        block_starts += range(row, row + length, block_rows)
        pages += own_pages

    bucket = bucket_of(len(tokens), max(positions) + 1)
    places = layout(bucket.rows)
    contents: Inputs[list[int] | NDArray[np.int32]] = Inputs(
        row_count=[len(tokens)],
        block_count=[len(block_starts)],
        draw_count=[len(draws) // _DRAW.size],
        extras_address=np.array([extras_address], np.uint64).view(np.int32),
        tokens=tokens,
        positions=positions,
        page_tables=page_tables,
        block_starts=[*block_starts, len(tokens)],
        draws=np.frombuffer(draws, np.int32),
        pages=pages,
    )
    words = np.zeros(places.pages.start + len(pages), np.int32)
    for place, content in zip(places, contents, strict=True):
        words[place.start : place.start + len(content)] = content
    return bucket, torch.from_numpy(words)


def unpack_results(step: Step, results: Tensor) -> list[Drawn]:
    words = results.numpy()
    ids, logprobs = words[:, ::2], words.view(np.float32)[:, 1::2]
    drawn = [Drawn(token) for token in ids[:, 0].tolist()]
    for index, draw in enumerate(step.draws):
        if draw.logprobs is not None and drawn[index].token >= 0:
            own = index, slice(1 + min(draw.logprobs, draw.vocabulary))
            chosen, *alternatives = zip(ids[own].tolist(), logprobs[own].tolist(), strict=True)
            drawn[index] = Drawn(*chosen, alternatives)
    return drawn
