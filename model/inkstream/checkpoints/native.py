"""Inkstream's own format: `GptConfig`'s fields in config.json, and `GPT`'s names for weights."""

import json
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import tokenizers
from pydantic import ConfigDict, TypeAdapter, ValidationError

from inkstream.checkpoints.companions import companion_files
from inkstream.checkpoints.families.family import Family
from inkstream.checkpoints.files import CONFIG, TOKENIZER, WEIGHTS, Settings, json_bytes
from inkstream.checkpoints.writing import replace_model
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.gpt import GPT
from inkstream.text.tokenizer import Tokenizer

MODEL_TYPE = "inkstream"
FORMAT_VERSION = 1
_HEADER = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION}
_STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)


def _read_config(settings: Settings) -> GptConfig:
    if (version := settings.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(
            f"format_version {version!r} is not supported: this release reads version "
            f"{FORMAT_VERSION}. Upgrade Inkstream"
        )
    fields = {name: value for name, value in settings.items() if name not in _HEADER}
    try:  # in a list, since pydantic takes no config for a bare dataclass
        (config,) = TypeAdapter(list[GptConfig], config=_STRICT).validate_json(json.dumps([fields]))
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(": ".join(map(str, [*problem["loc"][1:], problem["msg"]]))) from None
    return config


NATIVE = Family(_read_config)


def write_checkpoint(
    folder: str | Path,
    model: GPT,
    tokenizer: Tokenizer | tokenizers.Tokenizer,
    notes: dict[str, str] | None = None,
) -> None:
    """Save a model that `load` can open. `notes` become the metadata of its weights.

    A model that came from `read_checkpoint` keeps its end tokens and chat template.
    A crash at any moment leaves the folder's old model or the new one, whole.
    """
    folder = Path(folder).expanduser()
    replace_model(folder, checkpoint_files(folder, model, tokenizer, notes))


def checkpoint_files(
    folder: Path,
    model: GPT,
    tokenizer: Tokenizer | tokenizers.Tokenizer,
    notes: dict[str, str] | None,
) -> dict[str, bytes]:
    """What `write_checkpoint` puts in `folder`, by file name."""
    fields = asdict(model.config)
    del fields["dtype"]  # the weights carry their own
    raw = tokenizer.raw if isinstance(tokenizer, Tokenizer) else tokenizer
    return companion_files(folder, model.config, tokenizer) | {
        CONFIG: json_bytes(_HEADER | fields),
        TOKENIZER: raw.to_str(pretty=True).encode(),
        WEIGHTS: safetensors.torch.save(model.state_dict(), notes),
    }
