"""Qwen3.5's dense models: the gated delta rule in most layers, and gated attention in the rest."""

from functools import partial

import torch
from torch import Tensor

from inkstream.checkpoints.families.family import Reader, Stored, norms_plus_one
from inkstream.checkpoints.families.hybrid import hybrid_spec
from inkstream.checkpoints.families.llama import ATTENTION, layers_of_kind, llama_config, llama_like
from inkstream.checkpoints.files import Settings
from inkstream.errors import CheckpointError
from inkstream.spec import DeltaRuleSpec, ModelSpec

_DELTA = "layers.{}.linear_attn"
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def _read_config(settings: Settings) -> ModelSpec:
    settings = _DEFAULTS | settings
    config = llama_config(settings, qk_norm=True, mlp_bias=False)
    if config.activation != "silu":
        raise CheckpointError(f"hidden_act {config.activation!r} is not supported. Use silu")
    mixer = DeltaRuleSpec(
        heads=settings["linear_num_value_heads"],
        key_heads=settings["linear_num_key_heads"],
        key_size=settings["linear_key_head_dim"],
        value_size=settings["linear_value_head_dim"],
        taps=settings["linear_conv_kernel_dim"],
        epsilon=config.norm_epsilon,
    )
    interval = settings["full_attention_interval"]
    recurrent = layers_of_kind("linear_attention", settings, lambda n: (n + 1) % interval > 0)
    return hybrid_spec(config, settings, mixer, recurrent, gated_attention=True)


def _split_gates(stored: Stored, settings: Settings) -> Stored:
    """In `q_proj`, the rows of each head's query are followed by as many for its gate."""

    def half(read: Reader, which: int) -> Tensor:
        heads = read().chunk(2 * settings["num_attention_heads"])
        return torch.cat(heads[which::2])

    return dict(stored) | {
        name.replace("q_proj", part): partial(half, read, which)
        for name, read in stored.items()
        if ".q_proj." in name
        for which, part in enumerate(["q_proj", "gate_proj"])
    }


QWEN3_5 = llama_like(
    _read_config,
    {
        "blocks.{}.attn.gate": (f"{ATTENTION}gate_proj",),
        "blocks.{}.recurrent": (_DELTA,),
        "blocks.{}.recurrent.input": tuple(f"{_DELTA}.in_proj_{x}" for x in ("qkv", "z", "b", "a")),
        "blocks.{}.recurrent.conv": (f"{_DELTA}.conv1d",),
        "blocks.{}.recurrent.norm": (f"{_DELTA}.norm",),
        "blocks.{}.recurrent.proj": (f"{_DELTA}.out_proj",),
    },
    unused=("mtp.*",),  # a head that predicts further tokens
    transform=norms_plus_one,
    rearrange=_split_gates,
)
