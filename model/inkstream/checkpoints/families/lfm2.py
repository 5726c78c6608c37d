"""LFM2 and LFM2.5: most layers have a short gated convolution in place of attention."""

from inkstream.checkpoints.families.family import positive_number
from inkstream.checkpoints.families.hybrid import hybrid_spec
from inkstream.checkpoints.families.llama import (
    ATTENTION,
    layers_of_kind,
    llama_config,
    llama_like,
    refuse_partial_rotary,
)
from inkstream.checkpoints.files import Settings
from inkstream.spec import ConvolutionSpec, ModelSpec

_DEFAULTS = {
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "conv_bias": False,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1,
    "block_multiple_of": 256,
}


def _mlp_width(settings: Settings) -> int:
    width: int = settings["block_ff_dim" if "block_ff_dim" in settings else "intermediate_size"]
    if not settings["block_auto_adjust_ff_dim"]:
        return width
    width, unit = 2 * width // 3, int(positive_number(settings, "block_multiple_of"))
    if (multiplier := settings["block_ffn_dim_multiplier"]) is None:
        return width
    return -(-int(multiplier * width) // unit) * unit


def _read_config(settings: Settings) -> ModelSpec:
    settings = _DEFAULTS | settings
    refuse_partial_rotary(settings)
    config = llama_config(
        settings,
        mlp_dimension=_mlp_width(settings),
        norm_epsilon=positive_number(settings, "norm_eps", 1e-5),
        qk_norm=True,
        tied_head=settings.get("tie_embedding", settings["tie_word_embeddings"]),
    )
    attending = settings.get("full_attn_idxs")
    recurrent = layers_of_kind(
        "conv", settings, lambda index: attending is not None and index not in attending
    )
    mixer = ConvolutionSpec(config.dimension, settings["conv_L_cache"], settings["conv_bias"])
    return hybrid_spec(config, settings, mixer, recurrent)


LFM2 = llama_like(
    _read_config,
    {
        "blocks.{}.ln1": ("layers.{}.operator_norm",),
        "blocks.{}.attn.q_norm": (f"{ATTENTION}q_layernorm",),
        "blocks.{}.attn.k_norm": (f"{ATTENTION}k_layernorm",),
        "blocks.{}.attn.proj": (f"{ATTENTION}out_proj",),
        "blocks.{}.recurrent.input": ("layers.{}.conv.in_proj",),
        "blocks.{}.recurrent.conv": ("layers.{}.conv.conv",),
        "blocks.{}.recurrent.proj": ("layers.{}.conv.out_proj",),
        "blocks.{}.ln2": ("layers.{}.ffn_norm",),
        "blocks.{}.mlp.fc1": ("layers.{}.feed_forward.w1", "layers.{}.feed_forward.w3"),
        "blocks.{}.mlp.fc2": ("layers.{}.feed_forward.w2",),
        "ln_final": ("embedding_norm",),
    },
)
