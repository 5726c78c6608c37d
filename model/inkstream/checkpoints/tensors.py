"""The tensors of safetensors files, each read only when it is needed."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from inkstream.checkpoints.families.family import Family, Reader, Stored
from inkstream.checkpoints.files import reading
from inkstream.errors import CheckpointError


def list_tensors(paths: Iterable[Path]) -> Stored:
    stored: dict[str, Reader] = {}
    for path in paths:
        with reading(path):
            written_at = path.stat().st_mtime_ns
            with safe_open(path, "pt") as file:
                keys = file.keys()
        stored |= {key: partial(_read, path, key, written_at) for key in keys}
    return stored


def parameters_among(stored: Stored, family: Family) -> Stored:
    """The tensors that generating text needs, without the family's optional prefix."""
    return {name: reader for key, reader in stored.items() if (name := family.own_name(key))}


def _read(path: Path, key: str, written_at: int) -> Tensor:
    # Opened anew each time: pages of a file that stayed mapped would stay resident.
    with reading(path), safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
        replaced = path.stat().st_mtime_ns != written_at  # as by a training run that is still going
    if replaced:
        raise CheckpointError(f"{path} was replaced while it was being read. Try again")
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise CheckpointError(f"{path} holds {key} as {tensor.dtype}. Use unquantised weights")
    return tensor
