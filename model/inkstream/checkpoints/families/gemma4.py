"""Gemma 4's dense models: Gemma 3 with per-layer embeddings, and shared keys and values."""

from dataclasses import replace

from inkstream.checkpoints.families import gemma3
from inkstream.checkpoints.families.family import Stored, refuse_settings
from inkstream.checkpoints.families.llama import (
    ATTENTION,
    FULL,
    SLIDING,
    llama_like,
    sliding_layers,
)
from inkstream.checkpoints.files import Settings
from inkstream.errors import CheckpointError
from inkstream.spec import LayerInputSpec, ModelSpec

_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
}
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262_144, "sliding_window": 1024}
_ROPES: Settings = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _complete(settings: Settings) -> Settings:
    if settings.get("model_type") == "gemma4_unified_text":
        return _DEFAULTS | _UNIFIED_DEFAULTS | settings | {"hidden_size_per_layer_input": 0}
    return _DEFAULTS | settings


def _sliding(settings: Settings) -> list[bool]:
    return [*sliding_layers(settings, lambda index: (index + 1) % 6 > 0)[:-1], False]


def _layer_settings(settings: Settings, index: int, sliding: bool) -> Settings:
    if "per_layer_config" in settings:
        own = {int(key): value for key, value in (settings["per_layer_config"] or {}).items()}
        changes: Settings = own.get(index, {})
        return settings | changes
    if sliding:
        return settings
    heads = settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads")
    return settings | {
        "head_dim": settings.get("global_head_dim", 512),
        "num_key_value_heads": heads or settings["num_key_value_heads"],
    }


def _read_config(settings: Settings) -> ModelSpec:
    settings = _complete(settings)
    refuse_settings(settings, "enable_moe_block")
    if settings.get("use_bidirectional_attention") == "all":
        raise CheckpointError("use_bidirectional_attention is not supported. Use a causal model")
    kinds, layers = _sliding(settings), []
    ropes, storing = settings.get("rope_parameters") or _ROPES, _storing_layers(settings)
    last_to_store = {sliding: index for index, sliding in enumerate(kinds[:storing])}
    if set(kinds) != set(last_to_store):
        raise ValueError("num_kv_shared_layers leaves a kind of layer with no keys to share")
    for index, sliding in enumerate(kinds):
        own = _layer_settings(settings, index, sliding)
        if index >= storing and settings.get("use_double_wide_mlp"):
            own = own | {"intermediate_size": 2 * own["intermediate_size"]}
        layer = gemma3.gemma_layer(own, ropes[SLIDING if sliding else FULL], sliding, scale=1.0)
        kv_layer = last_to_store[sliding] if index >= storing else None
        mixer = replace(layer.attention, value_norm=True, kv_layer=kv_layer)
        layers.append(replace(layer, mixer=mixer, scaled=True))
    spec, width = gemma3.gemma_spec(settings, layers), settings["hidden_size_per_layer_input"]
    inputs = LayerInputSpec(width, layers[0].mlp.activation, spec.final_norm) if width else None
    return replace(spec, layer_inputs=inputs)


def _storing_layers(settings: Settings) -> int:
    return int(settings["num_hidden_layers"] - settings["num_kv_shared_layers"])


def _rearrange(stored: Stored, settings: Settings) -> Stored:
    """Layers that share keys may still have matrices for them. Keys may serve as values too."""
    settings, kept = _complete(settings), dict(stored)
    for index, sliding in enumerate(_sliding(settings)):
        attention = ATTENTION.format(index)
        own = [name for name in stored if name.startswith((f"{attention}k_", f"{attention}v_"))]
        if index >= _storing_layers(settings):
            kept = {name: kept[name] for name in kept.keys() - own}
        elif settings.get("attention_k_eq_v") and not sliding:
            kept |= {name.replace("k_proj", "v_proj"): stored[name] for name in own}
    return kept


GEMMA4 = llama_like(
    _read_config,
    gemma3.MODULES
    | {
        "blocks.{}": ("layers.{}",),
        "blocks.{}.attn.q": (f"{ATTENTION}q_proj",),
        "blocks.{}.input.gate": ("layers.{}.per_layer_input_gate",),
        "blocks.{}.input.proj": ("layers.{}.per_layer_projection",),
        "blocks.{}.input.post_ln": ("layers.{}.post_per_layer_input_norm",),
        "layer_inputs.embedding": ("embed_tokens_per_layer",),
        "layer_inputs.proj": ("per_layer_model_projection",),
        "layer_inputs.ln": ("per_layer_projection_norm",),
    },
    rearrange=_rearrange,
)
