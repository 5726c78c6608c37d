"""Phi-3 and Phi-4: Llama with its matrices already stacked, partial RoPE and LongRoPE."""

from inkstream.checkpoints.families.llama import (
    ATTENTION,
    MLP,
    llama_config,
    llama_like,
    with_attention,
)
from inkstream.checkpoints.families.rope import ORIGINAL_CONTEXT, rope_settings
from inkstream.checkpoints.files import Settings
from inkstream.config import GptConfig
from inkstream.spec import ModelSpec

_DEFAULTS = {"max_position_embeddings": 4096, ORIGINAL_CONTEXT: 4096, "rms_norm_eps": 1e-5}
_OLDER_NAMES_OF_LONGROPE = ("su", "yarn")


def _read_config(settings: Settings) -> GptConfig | ModelSpec:
    settings = _DEFAULTS | settings
    if (rope := rope_settings(settings))["rope_type"] in _OLDER_NAMES_OF_LONGROPE:
        settings["rope_scaling"] = rope | {"rope_type": "longrope"}
    config = llama_config(settings, qkv_bias=False, projection_bias=False, mlp_bias=False)
    return with_attention(config, settings, sliding=[True] * config.layers)


PHI3 = llama_like(
    _read_config,
    {"blocks.{}.attn.qkv": (f"{ATTENTION}qkv_proj",), "blocks.{}.mlp.fc1": (f"{MLP}gate_up_proj",)},
)
