"""Runs a step: its memory, its table of instructions, and the threads that share them."""
