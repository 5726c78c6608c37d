"""A text file as token ids, one for each code point, split for training and validation.

The file is read a piece at a time, and ids take the narrowest type that holds them, so memory
follows the size of the file whatever its script.
"""

import hashlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inkstream.errors import InkstreamError

Ids = NDArray[np.unsignedinteger[Any]]

PIECE_CHARACTERS = 2**18
VALIDATION_ONE_IN = 10
# Bytes that don't decode arrive as surrogates. NUL does decode, but is half of a UTF-16 letter.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Corpus:
    alphabet: str
    """The distinct characters in code point order. A character's id is its place here."""
    ids: Ids

    @property
    def training(self) -> Ids:
        return self.ids[: len(self.ids) * (VALIDATION_ONE_IN - 1) // VALIDATION_ONE_IN]

    @property
    def validation(self) -> Ids:
        return self.ids[len(self.training) :]

    @cached_property
    def digest(self) -> str:
        """Tells this text from any other, however its file was saved."""
        digest = hashlib.sha256(self.alphabet.encode())
        digest.update(self.ids.data)
        return digest.hexdigest()

    def decode(self, ids: Ids) -> str:
        return "".join(self.alphabet[token] for token in ids)


def read_corpus(path: Path, context: int) -> Corpus:
    """Each split must hold a window of `context` characters and the one that follows it."""
    # The alphabet isn't known until the end, so characters are first numbered as they turn up.
    arrivals: list[int] = []
    arrival_of = np.full(sys.maxunicode + 1, -1, np.int32)
    pieces = []
    for text in _read_pieces(path):
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        for point in np.unique(points[arrival_of.take(points) < 0]).tolist():
            arrival_of[point] = len(arrivals)
            arrivals.append(point)
        pieces.append(arrival_of.take(points).astype(np.min_scalar_type(len(arrivals) - 1)))

    length, needed = sum(map(len, pieces)), VALIDATION_ONE_IN * context + 1
    if length == 0:
        raise InkstreamError(f"{path} is empty. Give a file with text in it")
    if length < needed:
        raise InkstreamError(
            f"{path} is too short: it has {length:,} characters, and a context of {context:,} "
            f"needs {needed:,}. Add text, or lower `context`"
        )
    id_of = np.argsort(np.argsort(arrivals)).astype(pieces[-1].dtype)
    for piece, numbers in enumerate(pieces):
        pieces[piece] = id_of.take(numbers)
    return Corpus("".join(map(chr, sorted(arrivals))), np.concatenate(pieces))


def _read_pieces(path: Path) -> Iterator[str]:
    """Without a BOM, and with every line end as a line feed."""
    line = 1
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            while text := file.read(PIECE_CHARACTERS):
                if found := _NOT_TEXT.search(text):
                    line += text.count("\n", 0, found.start())
                    raise InkstreamError(
                        f"{path} is not UTF-8 text: line {line:,} has the byte "
                        f"0x{ord(found[0]) & 0xFF:02X}. Save it as UTF-8"
                    )
                line += text.count("\n")
                yield text
    except OSError as error:
        raise InkstreamError(f"{path} cannot be read ({error.strerror}). Check the path") from error
