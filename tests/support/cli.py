"""The `inkstream` command, run inside this process."""

import sys
from typing import NamedTuple
from unittest.mock import patch

import pytest

from inkstream_cli import main


class Outcome(NamedTuple):
    status: int | str
    """A string is what Python prints to stderr before it exits with 1."""
    out: str
    err: str


def run_command(capsys, *arguments):
    capsys.readouterr()
    command_line = ["inkstream", *map(str, arguments)]
    with patch.object(sys, "argv", command_line), pytest.raises(SystemExit) as ending:
        main()
    return Outcome(ending.value.code, *capsys.readouterr())


def complaint_of(outcome):
    """The one line with which a command must have failed."""
    assert isinstance(outcome.status, str), outcome
    assert outcome.status.startswith("inkstream: ")
    assert "\n" not in outcome.status
    assert not outcome.out
    return outcome.status
