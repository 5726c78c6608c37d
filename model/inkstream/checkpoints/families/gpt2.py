"""GPT-2, as transformers stores it."""

from inkstream.checkpoints.families.family import (
    Family,
    activation_fields,
    positive_number,
    refuse_settings,
    require_causal,
)
from inkstream.checkpoints.files import Settings
from inkstream.config import GptConfig


def _read_config(settings: Settings) -> GptConfig:
    refuse_settings(settings, "add_cross_attention", "pruned_heads")
    require_causal(settings)
    small = GptConfig()
    return GptConfig(
        vocab_size=settings.get("vocab_size", small.vocab_size),
        max_positions=settings.get("n_positions", small.max_positions),
        layers=settings.get("n_layer", small.layers),
        heads=settings.get("n_head", small.heads),
        dimension=settings.get("n_embd", small.dimension),
        mlp_dimension=settings.get("n_inner"),
        norm_epsilon=positive_number(settings, "layer_norm_epsilon", small.norm_epsilon),
        scale_by_head_size=settings.get("scale_attn_weights", True),
        scale_by_layer=settings.get("scale_attn_by_inverse_layer_idx", False),
        tied_head=settings.get("tie_word_embeddings", True),
        **activation_fields(settings.get("activation_function", "gelu_new")),
    )


GPT2 = Family(
    _read_config,
    modules={
        "token_embedding": ("wte",),
        "position_embedding": ("wpe",),
        "blocks.{}.ln1": ("h.{}.ln_1",),
        "blocks.{}.attn.qkv": ("h.{}.attn.c_attn",),
        "blocks.{}.attn.proj": ("h.{}.attn.c_proj",),
        "blocks.{}.ln2": ("h.{}.ln_2",),
        "blocks.{}.mlp.fc1": ("h.{}.mlp.c_fc",),
        "blocks.{}.mlp.fc2": ("h.{}.mlp.c_proj",),
        "ln_final": ("ln_f",),
        "head": ("lm_head",),
    },
    optional_prefix="transformer.",
    transposed_blocks=True,
    unused=("*.attn.bias", "*.attn.masked_bias", "multiple_choice_head.*"),
)
