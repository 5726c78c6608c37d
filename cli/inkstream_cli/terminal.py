"""Writing a model's text, which is not trusted, where a terminal may read it."""

import sys
from typing import TextIO

_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"
} | {ord("\r"): ""}


def inert(text: str) -> str:
    """With its control characters spelled out, so that it holds no escape sequence."""
    return text.translate(_CONTROLS)


def write(text: str, file: TextIO | None = None) -> None:
    """At once, by default to stdout. A pipe or a file gets the exact text."""
    file = file or sys.stdout
    file.write(inert(text) if file.isatty() else text)
    file.flush()


def remark(text: str) -> None:
    """A line that is no part of the answer."""
    write(f"{text}\n", sys.stderr)
