"""The parts of `inkstream batch`: its input, its output, and the answering in between."""
