"""A user's mistake ends in one line, in which settings are spelled as the command's flags."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from inkstream.errors import InkstreamError
from inkstream_cli.terminal import inert

# The ways in which a message names a setting, as opposed to using an ordinary word.
_SETTING = re.compile(
    r"""
      `\w+`
    | ^\w+(?=(\[\d+\])?:\ )                      # the field at fault, before pydantic's words
    | (?<=\bset\ )\w+(?=\ to\ )
    | (?<![^\ ])[a-z]+(_[a-z]+)+(?=[.,]?(\ |$))  # no English word has an underscore
    """,
    re.VERBOSE,
)


@contextmanager
def exiting_on_mistakes(flags: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except (InkstreamError, ValidationError) as error:
        variables = [value for name, value in os.environ.items() if name.startswith("INKSTREAM_")]
        message = respell(_message_of(error), flags, [*sys.argv[1:], *variables])
        sys.exit(f"inkstream: {inert(message)}")


def _message_of(error: InkstreamError | ValidationError) -> str:
    if isinstance(error, InkstreamError):
        return str(error)
    from inkstream_server.http.errors import first_problem  # brings FastAPI

    return str(first_problem(error.errors())).replace(": Value error, ", ": ", 1)


def respell(message: str, flags: Mapping[str, str], typed: Iterable[str]) -> str:
    """Whatever the user has `typed`, such as a path, stays as it is wherever it is quoted."""
    values = {value for word in typed for value in (word, word.partition("=")[2]) if value}
    quoted = [
        found.span()
        for value in values | {str(Path(value)) for value in values}
        for found in re.finditer(re.escape(value), message)
    ]

    def spell(setting: re.Match[str]) -> str:
        if any(start <= setting.start() and setting.end() <= end for start, end in quoted):
            return setting[0]
        return flags.get(setting[0].strip("`"), setting[0])

    return _SETTING.sub(spell, message)
