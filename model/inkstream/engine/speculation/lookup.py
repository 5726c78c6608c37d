"""Guesses that cost no step: what a sequence's own past suggests, and what a grammar forces."""

from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

SEARCHED_TOKENS = 2048
MATCH_LENGTHS = (1, 2, 4, 8)
MOST_SPELLINGS = 16
"""A mask that allows more tokens than this is taken to force nothing."""

_TOKEN_BYTES = array("i").itemsize


class Ngrams:
    """A sequence's latest tokens, as bytes that can be searched quickly."""

    def __init__(self, tokens: list[int]) -> None:
        self._history = bytearray(array("i", tokens[-SEARCHED_TOKENS:]))

    def append(self, token: int) -> None:
        self._history += array("i", [token])

    def follower(self) -> tuple[int, int] | None:
        """What followed the latest of the longest runs that the tokens end in, and its length."""
        history, match = self._history, None
        end = len(history) - _TOKEN_BYTES
        for length in MATCH_LENGTHS:
            run = history[-length * _TOKEN_BYTES :]
            while (found := history.rfind(run, 0, end)) > 0 and found % _TOKEN_BYTES:
                end = found + len(run) - 1  # those bytes straddle tokens
            if found < 0:
                break
            end = found + len(run)
            match = array("i", history[end : end + _TOKEN_BYTES])[0], length
        return match


def forced_token(mask: NDArray[np.uint32], spell: Callable[[int], bytes]) -> int | None:
    """The longest token that `mask` allows, if all the others are only beginnings of it."""
    if np.count_nonzero(mask) > MOST_SPELLINGS:
        return None
    words = np.flatnonzero(mask)
    bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
    if len(bits) > MOST_SPELLINGS:
        return None
    spellings = {spell(token): token for token in (32 * words[bits // 32] + bits % 32).tolist()}
    longest = max(spellings, key=len)
    return spellings[longest] if all(map(longest.startswith, spellings)) else None
