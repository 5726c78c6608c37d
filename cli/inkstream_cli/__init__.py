"""The `inkstream` command. Each subcommand has a module."""

import logging
import sys

import typer
from pydantic import ValidationError

from inkstream.errors import InkstreamError
from inkstream_cli.bench import bench
from inkstream_cli.generate import generate
from inkstream_cli.serve import serve
from inkstream_cli.train import train
from inkstream_server.http.errors import first_problem

app = typer.Typer(
    help="Serve small language models, quickly and reproducibly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve, generate, train, bench):
    app.command()(command)


def main() -> None:
    """A user's mistake ends in one line and no traceback."""
    logging.basicConfig(format="%(message)s")
    for package in ("inkstream", "inkstream_server", "inkstream_cli"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        app(prog_name="inkstream")
    except InkstreamError as error:
        sys.exit(f"inkstream: {error}")
    except ValidationError as error:
        sys.exit(f"inkstream: {first_problem(error.errors())}")
