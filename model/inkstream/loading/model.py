"""Opens a model: as its checkpoint has it, or packed for the CPU's kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inkstream.backends.choice import pack_weights
from inkstream.backends.cpu.image import Image
from inkstream.checkpoints.source import locate_model
from inkstream.checkpoints.tokenizer import tokenizer_in
from inkstream.settings import LoadSettings
from inkstream.spec import ModelSpec
from inkstream.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Model:
    """The fields are those of a `Checkpoint`. A packed model holds nothing of torch's."""

    spec: ModelSpec
    weights: "Mapping[str, Tensor] | Image"
    parameters: int
    sampling_defaults: dict[str, Any]
    slides: bool
    revision: str | None


def read_model(name: str | Path) -> tuple[Model, Tokenizer]:
    from inkstream.checkpoints.checkpoint import read_checkpoint  # these two bring torch
    from inkstream.checkpoints.shapes import parameter_shapes

    read = read_checkpoint(name)
    count = sum(map(prod, parameter_shapes(read.spec).values()))
    model = Model(
        read.spec, read.weights, count, read.sampling_defaults, read.slides, read.revision
    )
    return model, read.tokenizer


def packed_model(name: str | Path, asked: LoadSettings) -> tuple[Model, Tokenizer]:
    from inkstream.loading.identity import entry_name, stamp_of  # these two bring numba
    from inkstream.loading.weight_cache import WeightCache

    source, cache = locate_model(name), WeightCache(asked)
    entry, stamp = entry_name(source, asked), stamp_of(source)
    if kept := cache.get(entry, stamp):
        return kept, tokenizer_in(source, kept.spec.vocab_size)

    model, tokenizer = read_model(name)
    if stamp_of(source) != stamp:  # files were downloaded. The stamp must be older than the read
        stamp = stamp_of(source)
        model, tokenizer = read_model(name)
    assert not isinstance(model.weights, Image)
    model = replace(model, weights=pack_weights(model.spec, model.weights, model.parameters, asked))
    source = locate_model(name)
    if (entry_name(source, asked), stamp_of(source)) == (entry, stamp):
        cache.put(entry, stamp, model)
    return model, tokenizer
