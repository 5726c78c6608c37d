"""One module for each command, with a function of the same name.

A command imports torch and the server inside that function, so that its `--help` is quick.
"""
