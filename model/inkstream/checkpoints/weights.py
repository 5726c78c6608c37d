"""A checkpoint's tensors under `GPT`'s parameter names, read one at a time as they are used."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from inkstream.checkpoints.families.family import Family, Stored
from inkstream.checkpoints.shapes import parameter_shapes
from inkstream.errors import CheckpointError
from inkstream.spec import ModelSpec


class Weights(Mapping[str, Tensor]):
    """`spec` is the one given, with the head untied if the checkpoint has a different one."""

    def __init__(self, model_name: str, stored: Stored, family: Family, spec: ModelSpec) -> None:
        self._model_name = model_name
        self._family = family
        self._stored = dict(stored)
        self.spec = self._settle_head(spec) if spec.tied_head else spec
        self._shapes = parameter_shapes(self.spec)
        wanted = {source for name in self._shapes for source in family.sources(name)}
        for problem, names in [
            ("lacks", wanted - self._stored.keys()),
            ("has an unexpected", self._stored.keys() - wanted),
        ]:
            if names:
                raise self._mismatch(f"{problem} tensor {min(names)}")

    def __getitem__(self, name: str) -> Tensor:
        shape, sources = self._shapes[name], self._family.sources(name)
        parts = [self._stored[source]() for source in sources]
        if self._family.transposed_blocks and name.startswith("blocks."):
            parts = [part.t() if part.dim() == 2 else part for part in parts]
        stackable = all(part.dim() and part.shape[1:] == shape[1:] for part in parts)
        if not stackable or sum(map(len, parts)) != shape[0]:
            found = " + ".join(str(list(part.shape)) for part in parts)
            raise self._mismatch(f"has {sources[0]} as {found}, not {list(shape)}")
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        return self._family.transform(name, tensor, self.spec)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def _settle_head(self, spec: ModelSpec) -> ModelSpec:
        """A tied matrix may be stored under either of its names, or under both."""
        stored, embedding, head = self._stored, self._family.embedding, self._family.head
        if head not in stored:
            return spec
        if embedding in stored and not torch.equal(stored[embedding](), stored[head]()):
            return replace(spec, tied_head=False)
        stored[embedding] = stored.pop(head)
        return spec

    def _mismatch(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self._model_name} {problem}, so its weights do not match its config.json. "
            "Download or save the model again"
        )
