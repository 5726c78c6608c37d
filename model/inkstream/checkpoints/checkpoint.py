"""Reading a whole model: its config, tokenizer and weights."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from torch import Tensor

from inkstream.checkpoints.families.family import Family, refuse_settings
from inkstream.checkpoints.families.gpt2 import GPT2
from inkstream.checkpoints.families.llama import LLAMA, QWEN2, QWEN3
from inkstream.checkpoints.files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Settings,
    read_settings,
    read_text,
    reading,
)
from inkstream.checkpoints.hub import locate
from inkstream.checkpoints.native import MODEL_TYPE, NATIVE
from inkstream.checkpoints.weights import Weights
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.text.tokenizer import Tokenizer

FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "qwen2": QWEN2, "qwen3": QWEN3, MODEL_TYPE: NATIVE}
"""By the `model_type` of config.json."""


@dataclass(frozen=True)
class Checkpoint:
    config: GptConfig
    weights: Mapping[str, Tensor]
    """Fit for `GPT(config).load_state_dict`."""
    tokenizer: Tokenizer


def read_checkpoint(name: str | Path) -> Checkpoint:
    """Open a folder, or a model on the Hugging Face hub."""
    folder = locate(name, vet=_read_config)
    family, config = _read_config(folder)
    weights = Weights(folder, family, config)
    tokenizer = _read_tokenizer(folder, config.vocab_size)
    return Checkpoint(weights.config, weights, tokenizer)


def _read_config(folder: Path) -> tuple[Family, GptConfig]:
    settings = read_settings(folder / CONFIG)
    with reading(folder / CONFIG):
        if (kind := settings.get("model_type")) not in FAMILIES:
            raise CheckpointError(
                f"the architecture {kind!r} is not supported. Use one of: {', '.join(FAMILIES)}"
            )
        refuse_settings(settings, "quantization_config")
        return FAMILIES[kind], FAMILIES[kind].read_config(settings)


def _read_tokenizer(folder: Path, rows: int) -> Tokenizer:
    if not (folder / TOKENIZER).exists():
        raise CheckpointError(
            f"{folder} has no {TOKENIZER}. Save the model's tokenizer there with save_pretrained"
        )
    with reading(folder / TOKENIZER):
        raw = tokenizers.Tokenizer.from_str(read_text(folder / TOKENIZER))
    generation = read_settings(folder / GENERATION_CONFIG, optional=True)
    settings = read_settings(folder / CONFIG)
    begin = _token_ids(settings, "bos_token_id") or _token_ids(generation, "bos_token_id")
    ends = _token_ids(generation, "eos_token_id") + _token_ids(settings, "eos_token_id")
    extras = read_settings(folder / TOKENIZER_CONFIG, optional=True)
    with reading(folder / TOKENIZER_CONFIG) if extras else nullcontext():
        template, named = _chat_template(folder, extras), _named_tokens(extras)
    return Tokenizer(raw, rows, next(iter(begin), None), dict.fromkeys(ends), template, named)


def _token_ids(settings: Settings, key: str) -> list[int]:
    """The value may be a number, a list or null."""
    value = settings.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise CheckpointError(f"{key} must be a token id or a list of them. Correct the config")
    return ids


def _named_tokens(extras: Settings) -> dict[str, str]:
    return {
        name: token if isinstance(token, str) else token["content"]
        for name, token in extras.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _chat_template(folder: Path, extras: Settings) -> str | None:
    if (path := folder / CHAT_TEMPLATE).exists():
        return read_text(path)
    template: str | list[Settings] | None = extras.get("chat_template")
    if isinstance(template, list):  # several, by name
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template
