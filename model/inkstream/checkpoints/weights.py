"""A checkpoint's tensors under `GPT`'s parameter names, read one at a time as they are used."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inkstream.checkpoints.families.family import Family
from inkstream.checkpoints.files import WEIGHTS, reading, weight_files
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.gpt import GPT

EMBEDDING = "token_embedding.weight"
HEAD = "head.weight"


class _Uninitialized(TorchFunctionMode):
    """Skips `nn.init`, which even on the meta device costs a second of imports."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        skipped = getattr(func, "__module__", None) == "torch.nn.init"
        return None if skipped else func(*args, **(kwargs or {}))


def parameter_shapes(config: GptConfig) -> dict[str, torch.Size]:
    with torch.device("meta"), _Uninitialized():
        return {name: parameter.shape for name, parameter in GPT(config).named_parameters()}


class Weights(Mapping[str, Tensor]):
    """`config` is the one given, with the head untied if the checkpoint has a different one."""

    def __init__(self, folder: Path, family: Family, config: GptConfig) -> None:
        self._folder = folder
        self._family = family
        self._stored = _list_tensors(folder, family)
        self.config = self._settle_head(config) if config.tied_head else config
        self._shapes = parameter_shapes(self.config)
        wanted = {source for name in self._shapes for source in self._sources(name)}
        for problem, names in [
            ("lacks", wanted - self._stored.keys()),
            ("has an unexpected", self._stored.keys() - wanted),
        ]:
            if names:
                raise self._mismatch(f"{problem} tensor {min(names)}")

    def __getitem__(self, name: str) -> Tensor:
        shape = self._shapes[name]
        parts = [self._read(source) for source in self._sources(name)]
        if self._family.transposed_blocks and name.startswith("blocks."):
            parts = [part.t() if part.dim() == 2 else part for part in parts]
        stackable = all(part.dim() and part.shape[1:] == shape[1:] for part in parts)
        if not stackable or sum(map(len, parts)) != shape[0]:
            found = " + ".join(str(list(part.shape)) for part in parts)
            raise self._mismatch(f"has {self._sources(name)[0]} as {found}, not {list(shape)}")
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def _sources(self, name: str) -> list[str]:
        module, _, parameter = name.rpartition(".")
        layers = re.findall(r"(?<=^blocks\.)\d+", module)
        pattern = re.sub(r"(?<=^blocks\.)\d+", "{}", module)
        sources = self._family.modules.get(pattern, (pattern,))
        return [f"{source.format(*layers)}.{parameter}" for source in sources]

    def _read(self, source: str) -> Tensor:
        path, key, written_at = self._stored[source]
        # Opened anew each time: pages of a file that stayed mapped would stay resident.
        with reading(path), safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        if path.stat().st_mtime_ns != written_at:  # as by a training run that is still going
            raise CheckpointError(f"{path} was replaced while it was being read. Try again")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise CheckpointError(f"{path} holds {key} as {tensor.dtype}. Use unquantised weights")
        return tensor

    def _settle_head(self, config: GptConfig) -> GptConfig:
        """A tied matrix may be stored under either of its names, or under both."""
        (embedding,), (head,) = self._sources(EMBEDDING), self._sources(HEAD)
        if head not in self._stored:
            return config
        if embedding in self._stored and not torch.equal(self._read(embedding), self._read(head)):
            return replace(config, tied_head=False)
        self._stored[embedding] = self._stored.pop(head)
        return config

    def _mismatch(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self._folder} {problem}, so its weights do not match its config.json. "
            "Download or save the model again"
        )


def _list_tensors(folder: Path, family: Family) -> dict[str, tuple[Path, str, int]]:
    """Each stored parameter's file, key and time of writing, by its name without the prefix."""
    stored = {}
    for path in weight_files(folder):
        if path.name == WEIGHTS and not path.exists():
            raise CheckpointError(
                f"{folder} has no {WEIGHTS}. Save the model as safetensors: pickles are not read"
            )
        with reading(path):
            written_at = path.stat().st_mtime_ns
            with safe_open(path, "pt") as file:
                keys = file.keys()
        for key in keys:
            if not key.endswith(family.buffers):
                stored[key.removeprefix(family.optional_prefix)] = (path, key, written_at)
    return stored
