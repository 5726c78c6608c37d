"""A tiny model of each family that `GPT` cannot express, with transformers as its oracle."""

from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from inkstream.checkpoints import checkpoint
from inkstream.config import GptConfig
from inkstream.spec import spec_of
from tests.support.checkpoints import save_random

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN["original_max_position_embeddings"] = 128
_FACTORS = [1.1, 2.0, 6.0]
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 40,
    "sliding_window": 21,
    "final_logit_softcapping": 3.0,
}

FAMILIES = {
    "ministral3": {
        "sliding_window": 21,
        "head_dim": 16,
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 8, "factor": 64.0, "llama_4_scaling_beta": 0.3}
        | {"mscale": 1.2, "mscale_all_dim": 1.0},
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21},
    "phi3": {
        "sliding_window": 21,
        "original_max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.75,
            "short_factor": _FACTORS,
            "long_factor": _FACTORS,
        },
    },
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 21,
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            FULL: {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
        },
    },
    "gemma4_text": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 257,
    },
    "gemma4_unified_text": {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "lfm2": {
        "hidden_size": 40,
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "conv_bias": True,
        "block_multiple_of": 8,
    },
    "qwen3_5_text": {
        "head_dim": 32,
        "rms_norm_eps": 0.05,  # so large that a norm which left it out would show
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 96,
        "linear_value_head_dim": 96,
    },
}
"""By `model_type`: the settings that turn on all that is particular to it."""


@cache
def tiny_family(kind):
    """The model in transformers, its spec and its weights."""
    return _tiny(kind, FAMILIES[kind])


@cache
def tiny_long_rope(switch):
    """The same for a Phi whose frequencies change when a sequence is longer than `switch`."""
    rope = FAMILIES["phi3"]["rope_parameters"] | {"long_factor": [3.0, 9.0, 20.0]}
    return _tiny("phi3", {"original_max_position_embeddings": switch, "rope_parameters": rope})


def _tiny(kind, settings):
    with TemporaryDirectory() as folder:
        oracle = save_random(Path(folder), kind, max_position_embeddings=512, **deepcopy(settings))
        read = checkpoint.read_checkpoint(folder)
        weights = {name: tensor.clone() for name, tensor in read.weights.items()}
    return oracle, read.spec, weights


def _shape(kind, vocabulary, layers, width, mlp_width, heads, key_heads, context, **rest):
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": context,
        **rest,
    }


_PHI_4_SLOW_FACTORS = [32.03, 32.1, 32.13, 32.23, 32.6, 32.61, 32.64, 32.66, 32.7, 32.71, 32.93]
_PHI_4_SLOW_FACTORS += [32.97, 33.28, 33.49, 33.5, 44.16, 47.77]
PUBLISHED = {
    "mistral-7b": _shape(
        *("mistral", 32_768, 32, 4096, 14_336, 32, 8, 32_768),
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        sliding_window=None,
    ),
    "ministral-3-3b": {
        "model_type": "mistral3",
        "text_config": _shape(
            *("ministral3", 131_072, 26, 3072, 9216, 32, 8, 262_144),
            head_dim=128,
            rms_norm_eps=1e-5,
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16_384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
            sliding_window=None,
            tie_word_embeddings=True,
        ),
    },
    "smollm3-3b": _shape(
        *("smollm3", 128_256, 36, 2048, 11_008, 16, 4, 65_536),
        no_rope_layers=[1, 1, 1, 0] * 9,
        rope_theta=5e6,
        sliding_window=None,
    ),
    "phi-3-mini": _shape(
        *("phi3", 32_064, 32, 3072, 8192, 32, 32, 4096),
        original_max_position_embeddings=4096,
        rope_scaling=None,
        sliding_window=2047,
    ),
    "phi-4-mini": _shape(
        *("phi3", 200_064, 32, 3072, 8192, 24, 8, 131_072),
        original_max_position_embeddings=4096,
        partial_rotary_factor=0.75,
        rope_scaling={
            "type": "longrope",
            "short_factor": [1.0] * 48,
            "long_factor": [1.118320672**pair for pair in range(31)] + _PHI_4_SLOW_FACTORS,
        },
        sliding_window=262_144,
        tie_word_embeddings=True,
    ),
    "gemma-3-270m": _shape(
        *("gemma3_text", 262_144, 18, 640, 2048, 4, 1, 32_768),
        layer_types=([SLIDING] * 5 + [FULL]) * 3,
        rope_local_base_freq=1e4,
        rope_scaling=None,
        rope_theta=1e6,
        sliding_window=512,
    ),
    "gemma-3-4b": {
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text",
            "num_hidden_layers": 34,
            "hidden_size": 2560,
            "intermediate_size": 10_240,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window": 1024,
        },
    },
    "gemma-4-e2b": {
        "model_type": "gemma4",
        "text_config": _shape(
            *("gemma4_text", 262_144, 35, 1536, 6144, 8, 1, 131_072),
            final_logit_softcapping=30.0,
            global_head_dim=512,
            layer_types=([SLIDING] * 4 + [FULL]) * 7,
            num_global_key_value_heads=None,
            num_kv_shared_layers=20,
            use_double_wide_mlp=True,
        ),
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "num_hidden_layers": 16,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "block_ff_dim": 6656,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "rope_theta": 1e6,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _shape(
            *("qwen3_5_text", 248_320, 24, 1024, 3584, 8, 2, 262_144),
            head_dim=256,
            layer_types=(["linear_attention"] * 3 + [FULL]) * 6,
            linear_num_key_heads=16,
            linear_num_value_heads=16,
            tie_word_embeddings=True,
            rope_parameters={
                "rope_type": "default",
                "rope_theta": 10_000_000,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            },
        ),
    },
}
"""The settings that shape real models, spelt as their config.json files spell them."""


def published_spec(name):
    family = checkpoint.FAMILIES[PUBLISHED[name]["model_type"]]
    shape = family.read_config(family.text_settings(PUBLISHED[name]))
    return spec_of(shape) if isinstance(shape, GptConfig) else shape
