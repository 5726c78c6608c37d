"""Mistral: Llama with a sliding window in every layer, or in those that `layer_types` names."""

from inkstream.checkpoints.families.family import refuse_settings
from inkstream.checkpoints.families.llama import (
    llama_config,
    llama_like,
    refuse_partial_rotary,
    sliding_layers,
    with_attention,
)
from inkstream.checkpoints.files import Settings
from inkstream.config import GptConfig
from inkstream.spec import ModelSpec

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_MINISTRAL3 = {"max_position_embeddings": 262144, "head_dim": 128, "sliding_window": None}


def _read_config(settings: Settings) -> GptConfig | ModelSpec:
    third = settings.get("model_type") == "ministral3"
    settings = _DEFAULTS | (_MINISTRAL3 if third else {}) | settings
    refuse_settings(settings, "n_routed_experts")  # the wrapper also holds mixtures of experts
    refuse_partial_rotary(settings)
    config = llama_config(settings)
    return with_attention(config, settings, sliding_layers(settings, lambda index: True))


MISTRAL = llama_like(_read_config)
