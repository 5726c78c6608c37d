"""Inkstream's own format: `GptConfig`'s fields in config.json, and `GPT`'s names for weights."""

import json
from dataclasses import asdict
from pathlib import Path

import tokenizers
from pydantic import ConfigDict, TypeAdapter, ValidationError

from inkstream.checkpoints.families.family import Family
from inkstream.checkpoints.files import CONFIG, TOKENIZER, WEIGHTS, Settings
from inkstream.checkpoints.writing import write_file, write_tensors, writing
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.gpt import GPT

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
    folder: Path,
    model: GPT,
    tokenizer: tokenizers.Tokenizer,
    notes: dict[str, str] | None = None,
) -> None:
    """Save a model that `load` can open. `notes` become the metadata of its weights.

    Each file is replaced at once, so saving the same model again never leaves the folder broken.
    """
    fields = asdict(model.config)
    del fields["dtype"]  # the weights carry their own
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / CONFIG, f"{json.dumps(_HEADER | fields, indent=2)}\n".encode())
    write_file(folder / TOKENIZER, tokenizer.to_str(pretty=True).encode())
    write_tensors(folder / WEIGHTS, model.state_dict(), notes)
