"""Gemma 3: norms before and after each branch, and sliding layers with a RoPE of their own."""

from collections.abc import Sequence
from dataclasses import replace

from inkstream import reproducible
from inkstream.checkpoints.families.family import norms_plus_one, positive_number, refuse_settings
from inkstream.checkpoints.families.llama import (
    FULL,
    SLIDING,
    llama_config,
    llama_like,
    sliding_layers,
    window_of,
)
from inkstream.checkpoints.families.rope import read_rope
from inkstream.checkpoints.files import Settings
from inkstream.spec import LayerSpec, ModelSpec, layer_spec_of, spec_of

MODULES = {
    "blocks.{}.post_ln1": ("layers.{}.post_attention_layernorm",),
    "blocks.{}.ln2": ("layers.{}.pre_feedforward_layernorm",),
    "blocks.{}.post_ln2": ("layers.{}.post_feedforward_layernorm",),
}
# The config.json of a multimodal Gemma leaves out whatever has these values.
DEFAULTS: Settings = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}


def gemma_layer(settings: Settings, rope: Settings, sliding: bool, scale: float) -> LayerSpec:
    config = llama_config(settings | {"hidden_act": settings["hidden_activation"]}, qk_norm=True)
    layer, context = layer_spec_of(config), config.max_positions
    own_rope = read_rope({"max_position_embeddings": context} | rope, config.head_size)
    if own_rope.long_divisors:  # all layers would have to switch together
        raise ValueError("Gemma has no LongRoPE")
    mixer = replace(
        layer.attention,
        scale=scale,
        rope=own_rope,
        window=window_of(settings, context) if sliding else None,
    )
    mlp = replace(layer.mlp, large_activations=True)
    return replace(layer, mixer=mixer, mlp=mlp, post_norm=layer.mlp_norm)


def gemma_spec(settings: Settings, layers: Sequence[LayerSpec]) -> ModelSpec:
    spec, cap = spec_of(llama_config(settings)), "final_logit_softcapping"
    return replace(
        spec,
        layers=tuple(layers),
        embedding_scale=reproducible.power(spec.dimension, 0.5),
        logit_cap=None if settings.get(cap) is None else positive_number(settings, cap),
    )


def _read_config(settings: Settings) -> ModelSpec:
    settings = DEFAULTS | settings
    refuse_settings(settings, "use_bidirectional_attention", "attn_logit_softcapping")
    given = settings.get("rope_parameters") or {}
    local = {"rope_theta": settings.get("rope_local_base_freq", 1e4)} | (given.get(SLIDING) or {})
    full = {"rope_theta": settings.get("rope_theta", 1e6)} | (given.get(FULL) or {})
    full |= settings.get("rope_scaling") or {}
    scale = reproducible.power(positive_number(settings, "query_pre_attn_scalar", 256), -0.5)
    kinds = sliding_layers(settings, lambda n: (n + 1) % settings["sliding_window_pattern"] > 0)
    layers = [gemma_layer(settings, local if slides else full, slides, scale) for slides in kinds]
    return gemma_spec(settings, layers)


GEMMA3 = llama_like(_read_config, MODULES, transform=norms_plus_one)
