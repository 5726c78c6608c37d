"""BERT and RoBERTa: encoders, in which every position sees the whole text.

Their norms follow each branch and stay in the residual stream. That is the same as a norm before
the next branch, with the embeddings' norm as the first and the last layer's as the final one.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from inkstream.checkpoints.families.family import (
    Family,
    Stored,
    activation_fields,
    positive_number,
    refuse_settings,
)
from inkstream.checkpoints.files import Settings
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.spec import ModelSpec, spec_of

_LAYER = "encoder.layer.{}."
_POSITIONS = "embeddings.position_embeddings.weight"
_TOKEN_TYPES = "embeddings.token_type_embeddings.weight"
_MODULES = {
    "token_embedding": ("embeddings.word_embeddings",),
    "position_embedding": ("embeddings.position_embeddings",),
    "blocks.{}.attn.qkv": tuple(
        f"{_LAYER}attention.self.{part}" for part in ("query", "key", "value")
    ),
    "blocks.{}.attn.proj": (f"{_LAYER}attention.output.dense",),
    "blocks.{}.ln2": (f"{_LAYER}attention.output.LayerNorm",),
    "blocks.{}.mlp.fc1": (f"{_LAYER}intermediate.dense",),
    "blocks.{}.mlp.fc2": (f"{_LAYER}output.dense",),
}


def _first_position(settings: Settings) -> int:
    """RoBERTa counts positions on from the id of its padding token."""
    return 0 if settings["model_type"] == "bert" else int(settings.get("pad_token_id", 1)) + 1


def _read_config(settings: Settings) -> ModelSpec:
    refuse_settings(settings, "is_decoder", "add_cross_attention", "pruned_heads", "auto_map")
    if (kind := settings.get("position_embedding_type", "absolute")) != "absolute":
        raise CheckpointError(f"position_embedding_type {kind!r} is not supported. Use absolute")
    config = GptConfig(
        vocab_size=settings["vocab_size"],
        max_positions=settings.get("max_position_embeddings", 512) - _first_position(settings),
        layers=settings["num_hidden_layers"],
        heads=settings["num_attention_heads"],
        dimension=settings["hidden_size"],
        mlp_dimension=settings["intermediate_size"],
        norm_epsilon=positive_number(settings, "layer_norm_eps", 1e-12),
        **activation_fields(settings.get("hidden_act", "gelu")),
    )
    spec = spec_of(config)
    layer = spec.layers[0]
    layer = replace(layer, mixer=replace(layer.attention, causal=False), normed_stream=True)
    return replace(spec, layers=(layer,) * config.layers)


def _rearrange(stored: Stored, settings: Settings) -> Stored:
    """Give each norm to the branch after it, and add the first token type to every position."""
    count = settings["num_hidden_layers"]
    before = ["embeddings.", *(f"{_LAYER.format(index)}output." for index in range(count))]
    after = [*(f"blocks.{index}.ln1" for index in range(count)), "ln_final"]
    names = {
        f"{old}LayerNorm.{parameter}": f"{new}.{parameter}"
        for old, new in zip(before, after, strict=True)
        for parameter in ("weight", "bias")
    }
    moved = {names.get(name, name): reader for name, reader in stored.items()}
    if _POSITIONS in moved and _TOKEN_TYPES in moved:
        del moved[_TOKEN_TYPES]
        moved[_POSITIONS] = partial(_typed_positions, stored, _first_position(settings))
    return moved


def _typed_positions(stored: Stored, first: int) -> Tensor:
    return stored[_POSITIONS]()[first:].float() + stored[_TOKEN_TYPES]()[0].float()


BERT = Family(
    _read_config,
    _MODULES,
    optional_prefix="bert.",
    unused=("*pooler.*", "*.position_ids", "*.token_type_ids", "cls.*", "lm_head.*"),
    rearrange=_rearrange,
)
ROBERTA = replace(BERT, optional_prefix="roberta.")
