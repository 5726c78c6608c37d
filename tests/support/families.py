"""A tiny model of each family that `GPT` cannot express, with transformers as its oracle."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from inkstream.checkpoints.checkpoint import read_checkpoint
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
    "mistral": {"sliding_window": 21, "head_dim": 16},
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
        "rms_norm_eps": 0.05,
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 80,
        "linear_value_head_dim": 48,
    },
}
"""By `model_type`: the settings that turn on all that is particular to it."""


@cache
def tiny_family(kind):
    """The model in transformers, its spec and its weights."""
    with TemporaryDirectory() as folder:
        oracle = save_random(Path(folder), kind, max_position_embeddings=512, **FAMILIES[kind])
        checkpoint = read_checkpoint(folder)
        weights = {name: tensor.clone() for name, tensor in checkpoint.weights.items()}
    return oracle, checkpoint.spec, weights
