"""SmolLM3: Llama with no RoPE in every fourth layer."""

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
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}


def _read_config(settings: Settings) -> GptConfig | ModelSpec:
    settings = _DEFAULTS | settings
    refuse_partial_rotary(settings)
    config, interval = llama_config(settings), settings["no_rope_layer_interval"]
    # Despite its name, `no_rope_layers` has a 1 for each layer with RoPE.
    rotary = settings.get("no_rope_layers") or [(n + 1) % interval for n in range(config.layers)]
    if len(rotary) < config.layers:
        raise ValueError(f"no_rope_layers has {len(rotary)} entries for {config.layers} layers")
    windows = bool(settings.get("use_sliding_window"))
    sliding = sliding_layers(settings, lambda index: windows and not rotary[index])
    return with_attention(config, settings, sliding, rotary)


SMOLLM3 = llama_like(_read_config)
