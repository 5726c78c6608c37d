"""`python -m inkstream_cli` is the `inkstream` command."""

from inkstream_cli import main

main()
