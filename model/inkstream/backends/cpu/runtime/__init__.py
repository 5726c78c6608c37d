"""Runs a step: its table of instructions, and the threads that share them."""
