"""Writing files so that a crash at any moment leaves either the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from torch import Tensor

from inkstream.errors import CheckpointError

PARTIAL = ".partial"
"""Ends the name of a file that is still being written."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Blame `path` for whatever the system refuses inside."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written ({error.strerror}). Make room, or choose another folder"
        ) from error


def write_file(path: Path, data: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could keep the rename and lose the data
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, str] | None) -> None:
    write_file(path, safetensors.torch.save(tensors, notes))
