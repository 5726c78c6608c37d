"""Qwen2 and Qwen3, whose later layers may have a sliding window."""

from typing import Any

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

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _read(settings: Settings, **changes: Any) -> GptConfig | ModelSpec:
    settings = _DEFAULTS | settings
    refuse_partial_rotary(settings)
    config = llama_config(settings, mlp_bias=False, **changes)
    sliding = sliding_layers(settings, lambda index: index >= settings["max_window_layers"])
    return with_attention(config, settings, sliding if settings.get("use_sliding_window") else ())


QWEN2 = llama_like(lambda settings: _read(settings, qkv_bias=True, projection_bias=False))
QWEN3 = llama_like(lambda settings: _read({"head_dim": 128} | settings, qk_norm=True))
