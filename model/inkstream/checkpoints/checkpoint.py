"""Reading a whole model: its config, tokenizer and weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from inkstream.checkpoints.families.family import Family, refuse_settings
from inkstream.checkpoints.families.gpt2 import GPT2
from inkstream.checkpoints.families.llama import LLAMA, QWEN2, QWEN3
from inkstream.checkpoints.files import (
    CONFIG,
    read_settings,
    reading,
)
from inkstream.checkpoints.hub import locate
from inkstream.checkpoints.native import MODEL_TYPE, NATIVE
from inkstream.checkpoints.sampling_defaults import read_sampling_defaults
from inkstream.checkpoints.tokenizer import tokenizer_in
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
    sampling_defaults: dict[str, Any]
    """The `GenerateOptions` fields that the model's publisher recommends."""
    slides: bool
    """Whether it was trained on windows cut from anywhere in a text, and so can slide along one."""


def read_checkpoint(name: str | Path) -> Checkpoint:
    """Open a folder, or a model on the Hugging Face hub."""
    folder = locate(name, vet=_read_config)
    family, config = _read_config(folder)
    weights = Weights(folder, family, config)
    tokenizer = tokenizer_in(folder, config.vocab_size)
    slides = family is NATIVE and tokenizer.by_character
    return Checkpoint(weights.config, weights, tokenizer, read_sampling_defaults(folder), slides)


def _read_config(folder: Path) -> tuple[Family, GptConfig]:
    settings = read_settings(folder / CONFIG)
    with reading(folder / CONFIG):
        if (kind := settings.get("model_type")) not in FAMILIES:
            raise CheckpointError(
                f"the architecture {kind!r} is not supported. Use one of: {', '.join(FAMILIES)}"
            )
        refuse_settings(settings, "quantization_config")
        return FAMILIES[kind], FAMILIES[kind].read_config(settings)
