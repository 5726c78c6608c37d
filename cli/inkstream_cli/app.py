"""Finds the command that was asked for, and imports only that one."""

import logging
import sys
from importlib import import_module
from typing import Annotated

import typer

COMMANDS = {
    "serve": "Serve one model or several over HTTP.",
    "chat": "Talk to a model in the terminal.",
    "generate": "Continue a prompt, or answer it. No server is needed.",
    "batch": "Answer each line of a JSONL file. No server is needed.",
    "train": "Train a character-level model on a text file.",
    "bench": "Time a server on the standard workloads.",
}


def main() -> None:
    logging.basicConfig(format="%(message)s")
    for package in ("inkstream", "inkstream_server", "inkstream_cli"):
        logging.getLogger(package).setLevel(logging.INFO)
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_inkstream)
    chosen = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        if name == chosen:
            from inkstream_cli.flags import with_flags  # brings pydantic

            function = getattr(import_module(f"inkstream_cli.commands.{name}"), name)
            app.command(name, help=summary)(with_flags(function))
        else:
            app.command(name, help=summary)(lambda: None)  # only listed
    app(prog_name="inkstream")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"inkstream {version('inkstream')}")
        raise typer.Exit


def _inkstream(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve small language models, quickly and reproducibly."""
