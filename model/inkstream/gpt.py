"""The decoder as an ordinary, trainable torch module.

Shapes are written with B for the batch, T for new positions, P for cached ones, C for the
width, H for heads, D for the head size and V for the vocabulary.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from inkstream.cache import KvCache, LayerCache
from inkstream.config import GptConfig
from inkstream.functional import activate, causal_attention, split_heads
from inkstream.positions import rotate, rotations, sinusoids
from inkstream.spec import layer_spec_of

INITIAL_STD = 0.02


def _norm(config: GptConfig, width: int) -> nn.Module:
    kind = nn.LayerNorm if config.norm == "layer" else nn.RMSNorm
    return kind(width, eps=config.norm_epsilon)


class CausalSelfAttention(nn.Module):
    """Mixes each position with those before it."""

    def __init__(self, config: GptConfig, layer: int = 0) -> None:
        super().__init__()
        self.config = config
        self.spec = layer_spec_of(config, layer).attention
        qkv_width = config.query_width + 2 * config.key_width
        self.qkv = nn.Linear(config.dimension, qkv_width, bias=config.qkv_bias)
        self.q_norm = _norm(config, config.head_size) if config.qk_norm else nn.Identity()
        self.k_norm = _norm(config, config.head_size) if config.qk_norm else nn.Identity()
        self.proj = (
            nn.Linear(config.query_width, config.dimension, bias=config.projection_bias)
            if config.attention_projection
            else nn.Identity()
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: LayerCache | None = None) -> Tensor:
        config = self.config
        if x.dim() != 3 or x.shape[2] != config.dimension:
            raise ValueError(f"attention needs [B, T, {config.dimension}], got {list(x.shape)}")
        positions = _positions(x, cache.length if cache else 0, config)
        queries, keys, values = split_heads(self.qkv(x), self.spec)  # [B, H, T, D]
        queries, keys = self.q_norm(queries), self.k_norm(keys)
        if self.spec.rope:
            rotation = rotations(positions, self.spec.rope)
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        if cache:
            keys, values = cache.extend(keys, values)  # [B, H, P + T, D]
        dropout = config.dropout if self.training else 0.0
        mixed = causal_attention(queries, keys, values, self.spec.scale, dropout)  # [B, T, H x D]
        output: Tensor = self.dropout(self.proj(mixed))
        return output


class Mlp(nn.Module):
    """Transforms each position by itself."""

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.spec = layer_spec_of(config).mlp
        wide = config.mlp_width * (2 if config.gated_mlp else 1)
        self.fc1 = nn.Linear(config.dimension, wide, bias=config.mlp_bias)
        self.fc2 = nn.Linear(config.mlp_width, config.dimension, bias=config.mlp_bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.dropout(self.fc2(activate(self.fc1(x), self.spec)))
        return output


class Block(nn.Module):
    """Each half reads a normalised copy of the residual stream and adds to the stream."""

    def __init__(self, config: GptConfig, layer: int = 0) -> None:
        super().__init__()
        self.ln1 = _norm(config, config.dimension)
        self.attn = CausalSelfAttention(config, layer)
        self.ln2 = _norm(config, config.dimension)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, cache: LayerCache | None = None) -> Tensor:
        x = x + self.attn(self.ln1(x), cache)
        output: Tensor = x + self.mlp(self.ln2(x))
        return output


class GPT(nn.Module):
    """Maps token ids [B, T] to the logits [B, T, V] of the token that follows each."""

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.dimension)
        if config.positions == "learned":
            self.position_embedding = nn.Embedding(config.max_positions, config.dimension)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.ln_final = _norm(config, config.dimension)
        if not config.tied_head:
            self.head = nn.Linear(config.dimension, config.vocab_size, bias=config.head_bias)
        self.to(config.dtype)
        if config.initialization == "gpt2":
            self._initialize_like_gpt2()

    def _initialize_like_gpt2(self) -> None:
        # The residual stream sums 2 x layers outputs; smaller last layers keep its variance level.
        residual_std = INITIAL_STD / math.sqrt(2 * self.config.layers)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                writes_residual = name.endswith(("attn.proj", "mlp.fc2"))
                nn.init.normal_(module.weight, std=residual_std if writes_residual else INITIAL_STD)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(
        self, ids: Tensor, cache: KvCache | None = None, *, last_only: bool = False
    ) -> Tensor:
        """With a `cache`, continue from it. With `last_only`, return just [B, 1, V]."""
        config = self.config
        if ids.dim() != 2:
            raise ValueError(f"GPT needs ids of shape [B, T], got {list(ids.shape)}")
        if ids.dtype != torch.int64:
            raise TypeError(f"GPT needs int64 ids, got {ids.dtype}")
        layer_caches = cache.bind(config.layers, config.max_positions) if cache else None
        positions = _positions(ids, cache.length if cache else 0, config)

        x = self.token_embedding(ids)  # [B, T, C]
        if config.positions == "learned":
            x = x + self.position_embedding(positions)
        elif config.positions == "sinusoidal":
            x = x + sinusoids(positions, config.dimension).to(x.dtype)
        x = self.dropout(x)
        for layer, block in enumerate(self.blocks):
            x = block(x, layer_caches[layer] if layer_caches else None)
        x = self.ln_final(x[:, -1:] if last_only else x)
        return linear(x, self.token_embedding.weight) if config.tied_head else self.head(x)


def _positions(batch: Tensor, past: int, config: GptConfig) -> Tensor:
    """The positions [T] of a batch [B, T, ...] that follows `past` cached ones."""
    stop = past + batch.shape[1]
    if stop > config.max_positions:
        raise ValueError(f"{stop} positions do not fit a context of {config.max_positions}")
    return torch.arange(past, stop, device=batch.device)
