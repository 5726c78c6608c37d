"""Flags that are derived from settings, and messages that are respelled for them."""

import subprocess
import sys
from importlib.metadata import version

import pytest

import inkstream
from inkstream.options import GenerateOptions
from inkstream.settings import LoadSettings
from inkstream.training.settings import TrainingSettings
from inkstream_cli.app import COMMANDS
from inkstream_cli.complaints import respell
from tests.support.cli import run_command

HELP_PROGRAM = """
import contextlib, sys
from inkstream_cli import main

for command in sys.argv[1:]:
    sys.argv = ["inkstream", *command.split()]
    with contextlib.suppress(SystemExit):
        main()
    print("imported", command, *sorted({"fastapi", "numba", "torch"} & sys.modules.keys()))
"""


def test_help_imports_nothing_slow():
    helps = [f"{name} --help" for name in COMMANDS]
    command = [sys.executable, "-c", HELP_PROGRAM, "--help", "--version", *helps]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert f"inkstream {version('inkstream')}" in lines
    assert [line.removeprefix("imported ") for line in lines if line.startswith("imported ")] == [
        "--help",
        "--version",
        *helps,
    ]


@pytest.mark.parametrize(
    ("command", "model"),
    [("generate", GenerateOptions), ("serve", LoadSettings), ("train", TrainingSettings)],
)
def test_every_field_is_a_flag(command, model, capsys):
    words = run_command(capsys, command, "--help").out.split()
    assert {f"--{name.replace('_', '-')}" for name in model.model_fields} <= set(words)


@pytest.mark.parametrize(
    ("message", "typed", "expected"),
    [
        ("Lower kv_cache_mb or max_batch.", ["a"], "Lower --kv-cache-mb or max_batch."),
        ("3 steps in all. Raise `steps`", ["steps"], "3 steps in all. Raise --steps"),
        (
            "kv_cache_mb is gone. Raise `steps`",
            ["./kv_cache_mb"],
            "kv_cache_mb is gone. Raise --steps",
        ),
        ("my `steps` is gone", ["--out=my `steps`"], "my `steps` is gone"),
        ("a/kv_cache_mb has 'kv_cache_mb' in it", [], "a/kv_cache_mb has 'kv_cache_mb' in it"),
    ],
)
def test_settings_become_flags_and_the_users_text_does_not(message, typed, expected):
    assert respell(message, {"kv_cache_mb": "--kv-cache-mb", "steps": "--steps"}, typed) == expected


def test_each_public_name_of_the_package_can_be_imported():
    assert [getattr(inkstream, name).__name__ for name in inkstream.__all__] == inkstream.__all__
    assert not hasattr(inkstream, "nothing")
