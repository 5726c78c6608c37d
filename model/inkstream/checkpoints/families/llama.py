"""Llama as transformers stores it, and the parts of it that most other families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from inkstream.checkpoints.families.family import (
    Family,
    activation_fields,
    positive_number,
    require_causal,
)
from inkstream.checkpoints.families.rope import read_rope, rope_settings
from inkstream.checkpoints.files import Settings
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.spec import ModelSpec, RopeSpec, spec_of

FULL, SLIDING = "full_attention", "sliding_attention"
ATTENTION, MLP = "layers.{}.self_attn.", "layers.{}.mlp."
MODULES = {
    "token_embedding": ("embed_tokens",),
    "blocks.{}.ln1": ("layers.{}.input_layernorm",),
    "blocks.{}.attn.qkv": tuple(f"{ATTENTION}{part}_proj" for part in "qkv"),
    "blocks.{}.attn.q_norm": (f"{ATTENTION}q_norm",),
    "blocks.{}.attn.k_norm": (f"{ATTENTION}k_norm",),
    "blocks.{}.attn.proj": (f"{ATTENTION}o_proj",),
    "blocks.{}.ln2": ("layers.{}.post_attention_layernorm",),
    "blocks.{}.mlp.fc1": (f"{MLP}gate_proj", f"{MLP}up_proj"),
    "blocks.{}.mlp.fc2": (f"{MLP}down_proj",),
    "ln_final": ("norm",),
    "head": ("lm_head",),
}


def llama_like(
    read_config: Callable[[Settings], GptConfig | ModelSpec],
    modules: Mapping[str, tuple[str, ...]] | None = None,
    **fields: Any,
) -> Family:
    """A family with Llama's tensor names, except for `modules`."""
    fields = {"optional_prefix": "model.", "unused": ("*.rotary_emb.inv_freq",)} | fields
    return Family(read_config, {**MODULES, **(modules or {})}, **fields)


def llama_config(settings: Settings, **changes: Any) -> GptConfig:
    """Llama's shape, with `changes` to its fields. `with_attention` adds RoPE's settings."""
    require_causal(settings)
    config = GptConfig(
        vocab_size=settings["vocab_size"],
        max_positions=settings.get("max_position_embeddings", 2048),
        layers=settings["num_hidden_layers"],
        heads=settings["num_attention_heads"],
        kv_heads=settings.get("num_key_value_heads"),
        head_dimension=settings.get("head_dim"),
        dimension=settings["hidden_size"],
        mlp_dimension=settings["intermediate_size"],
        positions="rotary",
        norm="rms",
        norm_epsilon=positive_number(settings, "rms_norm_eps", 1e-6),
        qkv_bias=settings.get("attention_bias", False),
        projection_bias=settings.get("attention_bias", False),
        gated_mlp=True,
        mlp_bias=settings.get("mlp_bias", False),
        tied_head=settings.get("tie_word_embeddings", False),
        **activation_fields(settings.get("hidden_act", "silu")),
    )
    return replace(config, **changes)


def with_attention(
    config: GptConfig,
    settings: Settings,
    sliding: Sequence[bool] = (),
    rotary: Sequence[bool] = (),
) -> GptConfig | ModelSpec:
    """Add RoPE and sliding windows, and give a `GptConfig` if one can still express the model.

    `sliding` and `rotary` have an entry for each layer. By default none slides, and all turn.
    """
    rope = read_rope(settings, config.head_size)
    config = replace(config, rotary_base=rope.base, rotary_scaling=rope.scaling)
    plain, layers = spec_of(config), []
    for index, layer in enumerate(plain.layers):
        window = window_of(settings, plain.context) if sliding and sliding[index] else None
        own: RopeSpec | None = rope if not rotary or rotary[index] else None
        layers.append(replace(layer, mixer=replace(layer.attention, rope=own, window=window)))
    spec = replace(plain, layers=tuple(layers))
    return config if spec == plain else spec


def window_of(settings: Settings, context: int) -> int | None:
    """None for a window that hides nothing."""
    window = settings.get("sliding_window")
    if window is not None and type(window) is not int:
        raise ValueError(f"sliding_window must be an integer, got {window!r}")
    return window if window is not None and window < context else None


def layers_of_kind(kind: str, settings: Settings, by_default: Callable[[int], bool]) -> list[bool]:
    """Which layers are not full attention: as `layer_types` says, or `by_default` of the index."""
    count, kinds = settings["num_hidden_layers"], settings.get("layer_types")
    if not kinds:
        return [by_default(index) for index in range(count)]
    if unknown := set(kinds) - {FULL, kind}:
        raise CheckpointError(
            f"layer_types {min(unknown)!r} is not supported. Use {FULL} or {kind}"
        )
    if len(kinds) != count:
        raise ValueError(f"layer_types has {len(kinds)} entries for {count} layers")
    return [each == kind for each in kinds]


sliding_layers = partial(layers_of_kind, SLIDING)


def refuse_partial_rotary(settings: Settings) -> None:
    """For a family whose code in transformers always turns whole heads."""
    if rope_settings(settings).get("partial_rotary_factor") not in (None, 1):
        raise CheckpointError("partial_rotary_factor is not supported. Use a model without it")


def _read_llama(settings: Settings) -> GptConfig | ModelSpec:
    refuse_partial_rotary(settings)
    return with_attention(llama_config(settings), settings)


LLAMA = llama_like(_read_llama)
