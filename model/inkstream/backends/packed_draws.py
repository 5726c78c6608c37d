"""A step's draws and their results as 32-bit words, the form in which kernels handle them."""

import struct

import numpy as np
from numpy.typing import NDArray

from inkstream import reproducible
from inkstream.backends.interface import Step
from inkstream.options import MAX_LOGPROBS
from inkstream.sampling.draw import Drawn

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
            draw.key >> 32,
            draw.key & 0xFFFFFFFF,
            -1 if draw.logprobs is None else min(draw.logprobs, draw.vocabulary),
            -1 if draw.forced is None else draw.forced,
            adjustments,
            0 if draw.adjustments is None else len(draw.adjustments),
            mask,
            draw.temperature,
            draw.top_p,
            reproducible.log(draw.min_p),
        )
    return records, extras


def unpack_results(step: Step, words: NDArray[np.int32]) -> list[Drawn]:
    ids, logprobs = words[:, ::2], words.view(np.float32)[:, 1::2]
    drawn = list(map(Drawn, ids[:, 0].tolist()))
    for index, draw in enumerate(step.draws):
        if draw.logprobs is not None and drawn[index].token >= 0:
            own = index, slice(1 + min(draw.logprobs, draw.vocabulary))
            chosen, *alternatives = zip(ids[own].tolist(), logprobs[own].tolist(), strict=True)
            drawn[index] = Drawn(*chosen, alternatives)
    return drawn
