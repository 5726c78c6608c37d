"""The decoder's maths in plain torch, shared by the trainable module and the reference back end."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, scaled_dot_product_attention, silu

from inkstream.spec import AttentionSpec, MlpSpec


def split_heads(qkv: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor, Tensor]:
    """[..., T, q | k | v] -> queries, keys and values, each [..., heads, T, D]."""
    heads = qkv.unflatten(-1, (-1, spec.head_size)).transpose(-3, -2)
    queries, keys, values = heads.split([spec.heads, spec.stored_heads, spec.stored_heads], dim=-3)
    return queries, keys, values


def causal_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    dropout: float = 0.0,
    window: int | None = None,
) -> Tensor:
    """Attend from the last T of P + T positions. [B, H, T, D] -> [B, T, H x D]."""
    count, total = queries.shape[-2], keys.shape[-2]
    visible = None
    if window or 1 < count < total:  # torch's own causal mask assumes that nothing is cached
        everything = torch.ones(count, total, dtype=torch.bool, device=queries.device)
        visible = everything.tril(total - count).triu(total - count - (window or total) + 1)
    mixed = scaled_dot_product_attention(
        queries,
        keys,
        values,
        attn_mask=visible,
        dropout_p=dropout,
        is_causal=visible is None and count == total,
        scale=scale,
        enable_gqa=queries.shape[-3] != keys.shape[-3],
    )
    return mixed.transpose(-3, -2).flatten(-2)


def activate(wide: Tensor, spec: MlpSpec) -> Tensor:
    """The MLP's non-linearity. In a gated MLP, the first half of `wide` gates the second."""
    gate = wide[..., : spec.width]
    match spec.activation:
        case "gelu" | "tanh_gelu":
            gate = gelu(gate, approximate="tanh" if spec.activation == "tanh_gelu" else "none")
        case "relu":
            gate = relu(gate)
        case "silu":
            gate = silu(gate)
        case "sigmoid":
            gate = torch.sigmoid(gate)
    return gate * wide[..., spec.width :] if spec.gated else gate
