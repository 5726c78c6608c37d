"""`python -m inkstream_server` is the `inkstream` command."""

from inkstream_server.cli import main

main()
