"""The inference pass, written once over the few operations that each back end supplies.

A step's rows are the tokens of all its spans, end to end. Only `attend` knows which rows belong
together. A back end may run the pass at every step, or record it once and replay it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from inkstream.config import GptConfig
from inkstream.positions import rotations, sinusoids

Rows = TypeVar("Rows")
"""A back end's own form of activations [rows, width]."""
Matrix = TypeVar("Matrix")
"""A back end's own form of a weight matrix [outputs, inputs]."""


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm, as the config says. Only the first has a bias."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Linear(Generic[Matrix]):
    """`norm`, then the product and `bias`, then the config's activation if `activated`."""

    matrix: Matrix
    bias: Tensor | None
    norm: Norm | None = None
    activated: bool = False


@dataclass(frozen=True)
class Attention:
    """Norm and rotate queries and keys, store keys and values, and attend over the pages."""

    layer: int
    scale: float
    query_norm: Norm | None
    key_norm: Norm | None
    rotations: Tensor | None
    """[context, D], as `inkstream.positions.rotations` lays them out."""


class Operations(Protocol[Rows, Matrix]):
    """An operation adds its result to `residual` if it is given one, and may do so in place.

    Any other result of `linear` or `attend` has been read by the time that the same operation
    next runs without a residual, so its memory can be used again.
    """

    device: str

    def pack(self, weight: Tensor, norm: Norm | None) -> Matrix:
        """`norm` is the one that the matrix's inputs come from, which hints at their sizes."""

    def embed(self, tokens: Matrix, positions: Tensor | None) -> Rows:
        """Each row's token vector, plus its row of `positions` [context, C]."""

    def linear(self, x: Rows, layer: Linear[Matrix], residual: Rows | None = None) -> Rows: ...

    def attend(self, qkv: Rows, layer: Attention, residual: Rows | None = None) -> Rows: ...

    def keep_drawn(self, x: Rows) -> Rows:
        """Only the step's `drawn_rows`."""


@dataclass(frozen=True)
class _Block(Generic[Matrix]):
    qkv: Linear[Matrix]
    attention: Attention
    proj: Linear[Matrix] | None
    fc1: Linear[Matrix]
    fc2: Linear[Matrix]


class Decoder(Generic[Rows, Matrix]):
    """A model's weights in a back end's form. `weights` has the names of `GPT.state_dict()`."""

    def __init__(
        self, ops: Operations[Rows, Matrix], config: GptConfig, weights: Mapping[str, Tensor]
    ) -> None:
        def place(tensor: Tensor) -> Tensor:
            return tensor.detach().to(ops.device, torch.float32, copy=True).contiguous()

        def optional(name: str) -> Tensor | None:
            return place(weights[name]) if name in weights else None

        def norm(name: str) -> Norm | None:
            weight = optional(f"{name}.weight")
            return None if weight is None else Norm(weight, optional(f"{name}.bias"))

        def linear(name: str, norm: Norm | None = None, activated: bool = False) -> Linear[Matrix]:
            matrix = ops.pack(weights[f"{name}.weight"].detach(), norm)
            return Linear(matrix, optional(f"{name}.bias"), norm, activated)

        def block(layer: int) -> _Block[Matrix]:
            name, scale = f"blocks.{layer}", config.attention_scale(layer)
            head_norms = norm(f"{name}.attn.q_norm"), norm(f"{name}.attn.k_norm")
            return _Block(
                qkv=linear(f"{name}.attn.qkv", norm(f"{name}.ln1")),
                attention=Attention(layer, scale, *head_norms, rotary),
                proj=linear(f"{name}.attn.proj") if config.attention_projection else None,
                fc1=linear(f"{name}.mlp.fc1", norm(f"{name}.ln2"), activated=True),
                fc2=linear(f"{name}.mlp.fc2"),
            )

        context = torch.arange(config.max_positions)
        rotary = place(rotations(context, config)) if config.positions == "rotary" else None
        self._ops = ops
        final_norm = norm("ln_final")
        tokens = weights["token_embedding.weight"].detach()
        self._tokens = ops.pack(tokens, final_norm if config.tied_head else None)
        self._positions = (
            place(sinusoids(context, config.dimension))
            if config.positions == "sinusoidal"
            else optional("position_embedding.weight")
        )
        self._blocks = [block(layer) for layer in range(config.layers)]
        self._head = (
            Linear(self._tokens, None, final_norm)
            if config.tied_head
            else linear("head", final_norm)
        )

    def forward(self) -> Rows:
        """The logits of the step's drawn rows."""
        ops = self._ops
        x = ops.embed(self._tokens, self._positions)
        for block in self._blocks:
            # Past the last attention, rows no longer affect each other: drop those nobody reads.
            keep = ops.keep_drawn if block is self._blocks[-1] else lambda rows: rows
            qkv = ops.linear(x, block.qkv)
            if block.proj:
                x = ops.linear(keep(ops.attend(qkv, block.attention)), block.proj, keep(x))
            else:
                x = keep(ops.attend(qkv, block.attention, x))
            x = ops.linear(ops.linear(x, block.fc1), block.fc2, x)
        return ops.linear(x, self._head)
