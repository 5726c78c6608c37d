"""Llama and its close relatives Qwen2 and Qwen3, as transformers stores them."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from inkstream.checkpoints.families.family import (
    Family,
    activation_fields,
    positive_number,
    refuse_settings,
    require_causal,
)
from inkstream.checkpoints.files import Settings
from inkstream.config import GptConfig, RotaryScaling
from inkstream.errors import CheckpointError

QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}


def _read_llama(settings: Settings) -> GptConfig:
    require_causal(settings)
    return GptConfig(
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
        **_rotary_fields(settings),
    )


def _read_qwen(settings: Settings) -> GptConfig:
    refuse_settings(settings, "use_sliding_window")
    if unknown := set(settings.get("layer_types") or ()) - {"full_attention"}:
        raise CheckpointError(f"layer_types {min(unknown)!r} is not supported. Use full_attention")
    return replace(_read_llama(QWEN_DEFAULTS | settings), mlp_bias=False)


def _read_qwen2(settings: Settings) -> GptConfig:
    return replace(_read_qwen(settings), qkv_bias=True, projection_bias=False)


def _read_qwen3(settings: Settings) -> GptConfig:
    return replace(_read_qwen({"head_dim": 128} | settings), qk_norm=True)


def _rotary_fields(settings: Settings) -> dict[str, Any]:
    """Newer configs have `rope_parameters`; older ones `rope_theta` and `rope_scaling`."""
    refuse_settings(settings, "rope_interleaved")
    rope = settings | (settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise CheckpointError("partial_rotary_factor is not supported. Use a model without it")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise CheckpointError(f"rope_type {kind!r} is not supported. Use one of: default, llama3")
    scaling = None
    if kind == "llama3":
        numbers: list[Any] = [positive_number(rope, field.name) for field in fields(RotaryScaling)]
        scaling = RotaryScaling(*numbers)
    return {"rotary_base": positive_number(rope, "rope_theta", 10_000.0), "rotary_scaling": scaling}


def _family(read_config: Callable[[Settings], GptConfig]) -> Family:
    attention, mlp = "layers.{}.self_attn.", "layers.{}.mlp."
    return Family(
        read_config,
        modules={
            "token_embedding": ("embed_tokens",),
            "blocks.{}.ln1": ("layers.{}.input_layernorm",),
            "blocks.{}.attn.qkv": tuple(f"{attention}{part}_proj" for part in "qkv"),
            "blocks.{}.attn.q_norm": (f"{attention}q_norm",),
            "blocks.{}.attn.k_norm": (f"{attention}k_norm",),
            "blocks.{}.attn.proj": (f"{attention}o_proj",),
            "blocks.{}.ln2": ("layers.{}.post_attention_layernorm",),
            "blocks.{}.mlp.fc1": (f"{mlp}gate_proj", f"{mlp}up_proj"),
            "blocks.{}.mlp.fc2": (f"{mlp}down_proj",),
            "ln_final": ("norm",),
            "head": ("lm_head",),
        },
        optional_prefix="model.",
        unused=("*.rotary_emb.inv_freq",),
    )


LLAMA, QWEN2, QWEN3 = map(_family, (_read_llama, _read_qwen2, _read_qwen3))
