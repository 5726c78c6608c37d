"""Reading a whole model: its config, tokenizer and weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from inkstream.checkpoints.companions import remember
from inkstream.checkpoints.families.bert import BERT, ROBERTA
from inkstream.checkpoints.families.family import Family
from inkstream.checkpoints.families.gemma3 import GEMMA3
from inkstream.checkpoints.families.gemma4 import GEMMA4
from inkstream.checkpoints.families.gpt2 import GPT2
from inkstream.checkpoints.families.lfm2 import LFM2
from inkstream.checkpoints.families.llama import LLAMA
from inkstream.checkpoints.families.mistral import MISTRAL
from inkstream.checkpoints.families.phi3 import PHI3
from inkstream.checkpoints.families.qwen import QWEN2, QWEN3
from inkstream.checkpoints.families.qwen3_5 import QWEN3_5
from inkstream.checkpoints.families.smollm3 import SMOLLM3
from inkstream.checkpoints.files import CONFIG, GENERATION_CONFIG, reading
from inkstream.checkpoints.lora import Lora
from inkstream.checkpoints.native import MODEL_TYPE, NATIVE
from inkstream.checkpoints.repository import Repository
from inkstream.checkpoints.sampling_defaults import read_sampling_defaults
from inkstream.checkpoints.sentence import with_pooling, without_spare_weights
from inkstream.checkpoints.source import locate_model
from inkstream.checkpoints.tensors import list_tensors, parameters_among
from inkstream.checkpoints.tokenizer import tokenizer_in
from inkstream.checkpoints.weights import Weights
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.spec import ModelSpec, spec_of
from inkstream.text.tokenizer import Tokenizer

FAMILIES = {
    "bert": BERT,
    "gemma3": GEMMA3.as_multimodal(),
    "gemma3_text": GEMMA3,
    "gemma4": GEMMA4.as_multimodal(),
    "gemma4_text": GEMMA4,
    "gemma4_unified": GEMMA4.as_multimodal(),
    "gemma4_unified_text": GEMMA4,
    "gpt2": GPT2,
    "lfm2": LFM2,
    "llama": LLAMA,
    "ministral": MISTRAL,
    "ministral3": MISTRAL,
    "mistral": MISTRAL,
    "mistral3": MISTRAL.as_multimodal(),
    "phi3": PHI3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_5": QWEN3_5.as_multimodal(),
    "qwen3_5_text": QWEN3_5,
    "roberta": ROBERTA,
    "smollm3": SMOLLM3,
    "xlm-roberta": ROBERTA,
    MODEL_TYPE: NATIVE,
}
"""By the `model_type` of config.json."""


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    """What a back end runs."""
    weights: Mapping[str, Tensor]
    """Fit for `GPT(config).load_state_dict`."""
    tokenizer: Tokenizer
    sampling_defaults: dict[str, Any]
    """The `GenerateOptions` fields that the model's publisher recommends."""
    slides: bool
    """Whether it was trained on windows cut from anywhere in a text, and so can slide along one."""
    revision: str | None
    """The hub commit that the name resolved to. None for a folder."""
    gpt_config: GptConfig | None
    """None for a family that `GPT` cannot express."""

    @property
    def config(self) -> GptConfig:
        if self.spec.pooling:
            raise CheckpointError(
                "this is an embedding model, which cannot be trained here. "
                "Fine-tune it with sentence-transformers"
            )
        if self.gpt_config is None:
            raise CheckpointError(
                "GPT cannot express this model, so it cannot be trained here: GPT's layers are all "
                "alike, with full attention, plain or Llama 3 RoPE, and norms only before a "
                "branch. Generate with inkstream.load, and fine-tune with transformers or PEFT"
            )
        return self.gpt_config


def read_checkpoint(name: str | Path) -> Checkpoint:
    """Open a model or a LoRA adapter: a folder, or a hub name with an optional `@revision`."""
    source = locate_model(name)
    base = source.base
    lora = Lora(source.adapter) if source.adapter else None
    family, shape = _read_config(base)
    spec = with_pooling(spec_of(shape) if isinstance(shape, GptConfig) else shape, source)
    files = base.weight_files()
    tokenizer = tokenizer_in(source, spec.vocab_size)
    defaults = read_sampling_defaults(source.having(GENERATION_CONFIG).path(GENERATION_CONFIG))

    # Only now that all else is known to be usable are the weights downloaded.
    stored = parameters_among(list_tensors(map(base.path, files)), family)
    if lora:
        stored = lora.merged_into(stored, family, spec.tied_head)
        rows = len(stored[family.embedding]()) if family.embedding in stored else spec.vocab_size
        if rows != spec.vocab_size:  # the embedding was resized for added tokens
            spec, tokenizer = replace(spec, vocab_size=rows), tokenizer_in(source, rows)
    stored = family.rearrange(stored, family.text_settings(base.config()))
    if spec.pooling:
        stored = without_spare_weights(stored, family, spec)
    weights = Weights(source.repositories[0].name, stored, family, spec)
    config = None
    if isinstance(shape, GptConfig) and not spec.pooling:
        config = replace(shape, vocab_size=spec.vocab_size, tied_head=weights.spec.tied_head)
        remember(config, tokenizer, defaults)
    return Checkpoint(
        weights.spec,
        weights,
        tokenizer,
        defaults,
        slides=family is NATIVE and tokenizer.by_character,
        revision=source.repositories[0].revision,
        gpt_config=config,
    )


def _read_config(repository: Repository) -> tuple[Family, GptConfig | ModelSpec]:
    settings = repository.config()
    with reading(repository.path(CONFIG)):
        if (kind := settings.get("model_type")) not in FAMILIES:
            raise CheckpointError(
                f"the architecture {kind!r} is not supported. Use one of: {', '.join(FAMILIES)}"
            )
        if settings.get("quantization_config") or settings.get("quantization"):  # MLX's name
            raise CheckpointError(
                "the weights are quantised, as quantization_config says. Give the release that "
                "they were made from, whose name may end in -BF16, and set the precision instead"
            )
        family = FAMILIES[kind]
        return family, family.read_config(family.text_settings(settings))
