"""`uniqueItems` for items that cannot be listed: no grammar can say it, but a mask can."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from inkstream.text.tokenizer import Tokenizer

CAPTURE = "distinct items"
"""Under this name a grammar captures the finished items of such an array, commas included."""

_DECODER = json.JSONDecoder()


class Repeats:
    """Finds the tokens that would finish an item for the second time."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = tokenizer.token_bytes
        self._sorted = np.array(sorted(range(tokenizer.size), key=self._bytes), np.int32)

    def tokens(self, text: bytearray, items: bytes) -> Iterator[int]:
        """`items` is the last capture in `text`, whose array may have been closed since."""
        opening = b"[" + items + b","
        if (start := text.rfind(opening)) < 0:
            return
        begun = bytes(text[start + len(opening) :])
        if begun not in b" " + items + b",":  # the usual case, told without parsing
            return
        for item in _split(items.decode()):
            # A number is finished only by what follows it.
            for ending in (b",", b"]") if item[-1:].isdigit() else (b"",):
                if (repeat := b" " + item + ending).startswith(begun) and repeat != begun:
                    yield from self._starting_with(repeat[len(begun) :])

    def _starting_with(self, prefix: bytes) -> list[int]:
        first, last = (
            bisect_left(self._sorted, bound, key=lambda token: self._bytes(int(token)))
            for bound in (prefix, prefix + b"\xff")
        )
        return list(map(int, self._sorted[first:last]))


def _split(items: str) -> Iterator[bytes]:
    start = 0
    with suppress(RecursionError):  # left to the check of the finished answer
        while start < len(items):
            end = _DECODER.raw_decode(items, start)[1]
            yield items[start:end].encode()
            start = end + len(", ")
