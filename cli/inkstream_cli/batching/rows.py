"""The input: a JSONL file that is read a line at a time, so that its size does not matter."""

import hashlib
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from inkstream.errors import InkstreamError


class Row(NamedTuple):
    line: int
    """Its number in the file, from 1."""
    text: str


class Survey(NamedTuple):
    rows: int
    digest: str
    """Of the rows and their places. Other line ends, or a byte order mark, do not change it."""


def read_rows(path: Path) -> Generator[Row, None, None]:
    """A blank line is no row. Files that were joined may have a byte order mark on any line."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if text := line.removeprefix("\ufeff").strip():
                yield Row(number, text)


def survey(path: Path) -> Survey:
    """Read the whole file once, so that one in another encoding is refused before any work."""
    rows, digest = 0, hashlib.sha256()
    try:
        if path.exists() and not path.is_file():
            raise InkstreamError(f"{path} is not a regular file. Save the rows in one")
        for row in read_rows(path):
            digest.update(f"{row.line} {row.text}\n".encode())
            rows += 1
    except OSError as error:
        raise InkstreamError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InkstreamError(f"line {row.line} of {path} is not UTF-8. Save it as UTF-8") from None
    return Survey(rows, digest.hexdigest())
