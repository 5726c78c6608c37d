"""The `inkstream` command."""

from inkstream_cli.app import main

__all__ = ["main"]
