"""Opens a model: as its checkpoint has it, or packed for the CPU's kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inkstream.backends.choice import pack_weights
from inkstream.backends.cpu.image import Image
from inkstream.backends.fit import draft_fits
from inkstream.chat.turn import Chat
from inkstream.checkpoints.source import locate_model
from inkstream.checkpoints.tokenizer import tokenizer_in
from inkstream.errors import CheckpointError
from inkstream.settings import LoadSettings
from inkstream.spec import ModelSpec
from inkstream.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Model:
    """Most fields are those of a `Checkpoint`. A packed model holds nothing of torch's."""

    spec: ModelSpec
    weights: "Mapping[str, Tensor] | Image"
    parameters: int
    sampling_defaults: dict[str, Any]
    slides: bool
    revision: str | None
    room_for_draft: bool = False
    """When it was packed. The same model is packed otherwise where memory is short."""
    in_weight_cache: bool = False


def open_model(name: str | Path, asked: LoadSettings, packed: bool) -> tuple[Model, Tokenizer]:
    if not packed:
        model, tokenizer = _read(name)
        return model, _with_template(tokenizer, asked.chat_template)
    from inkstream.loading.identity import entry_name, stamp_of  # these two bring numba
    from inkstream.loading.weight_cache import WeightCache

    source, cache = locate_model(name), WeightCache(asked)
    entry, stamp = entry_name(source, asked), stamp_of(source)
    kept = cache.get(entry, stamp)
    if kept and kept.room_for_draft == draft_fits(kept.parameters, asked.precision):
        tokenizer = tokenizer_in(source, kept.spec.vocab_size)
        # A snapshot has one entry, and a revision only if it is given by its name on the hub.
        kept = replace(kept, revision=source.repositories[0].revision, in_weight_cache=True)
        return kept, _with_template(tokenizer, asked.chat_template)
    del kept  # packing needs its memory

    model, tokenizer = _read(name)
    if stamp_of(source) != stamp:  # files were downloaded. The stamp must be older than the read
        stamp = stamp_of(source)
        model, tokenizer = _read(name)
    tokenizer = _with_template(tokenizer, asked.chat_template)
    assert not isinstance(model.weights, Image)
    room = draft_fits(model.parameters, asked.precision)
    image = pack_weights(model.spec, model.weights, model.parameters, asked)
    model = replace(model, weights=image, room_for_draft=room)
    source = locate_model(name)
    unchanged = (entry_name(source, asked), stamp_of(source)) == (entry, stamp)
    return replace(model, in_weight_cache=unchanged and cache.put(entry, stamp, model)), tokenizer


def _read(name: str | Path) -> tuple[Model, Tokenizer]:
    from inkstream.checkpoints.checkpoint import read_checkpoint  # these two bring torch
    from inkstream.checkpoints.shapes import parameter_shapes

    read = read_checkpoint(name)
    count = sum(map(prod, parameter_shapes(read.spec).values()))
    model = Model(
        read.spec, read.weights, count, read.sampling_defaults, read.slides, read.revision
    )
    return model, read.tokenizer


def _with_template(tokenizer: Tokenizer, file: Path | None) -> Tokenizer:
    if file is None:
        return tokenizer
    try:
        tokenizer.chat_template = file.read_text(encoding="utf-8-sig")
        if not tokenizer.chat_template.strip():
            raise ValueError("it is empty")
        tokenizer.tool_template = None
        Chat(tokenizer)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CheckpointError(f"cannot use the chat template {file}: {reason}") from None
    return tokenizer
