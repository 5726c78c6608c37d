"""The inference pass, written once over the few operations that each back end supplies.

A step's rows are the tokens of all its spans, end to end. Only `attend` knows which rows belong
together. A back end may run the pass at every step, or record it once and replay it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from inkstream.positions import rotations, sinusoids
from inkstream.spec import AttentionSpec, MlpSpec, ModelSpec, NormSpec, RopeSpec

Rows = TypeVar("Rows")
"""A back end's own form of activations [rows, width]."""
Matrix = TypeVar("Matrix")
"""A back end's own form of a weight matrix [outputs, inputs]."""


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    centered: bool  # a layer norm subtracts the mean, and an RMS norm does not
    epsilon: float


@dataclass(frozen=True)
class Linear(Generic[Matrix]):
    """`norm`, then the product and `bias`, then the activation and gate of `activation`."""

    matrix: Matrix
    bias: Tensor | None
    norm: Norm | None = None
    activation: MlpSpec | None = None


@dataclass(frozen=True)
class Attention:
    """Norm and rotate queries and keys, store keys and values, and attend over the pages."""

    spec: AttentionSpec
    layer: int
    query_norm: Norm | None
    key_norm: Norm | None
    rotations: Tensor | None  # [context, D], as `inkstream.positions.rotations` lays them out


class Operations(Protocol[Rows, Matrix]):
    """An operation adds its result to `residual` if it is given one, and may do so in place.

    Any other result of `linear` or `attend` has been read by the time that the same operation
    next runs without a residual, so its memory can be used again.
    """

    device: str

    def pack(self, name: str, weight: Tensor, norm: Norm | None) -> Matrix:
        """Convert a matrix. Its inputs come from `norm`, which hints at their sizes."""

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
        self, ops: Operations[Rows, Matrix], spec: ModelSpec, weights: Mapping[str, Tensor]
    ) -> None:
        def place(tensor: Tensor) -> Tensor:
            return tensor.detach().to(ops.device, torch.float32, copy=True).contiguous()

        @cache
        def rope_table(rope: RopeSpec | None) -> Tensor | None:
            return place(rotations(torch.arange(spec.context), rope)) if rope else None

        def norm(name: str, own: NormSpec | None) -> Norm | None:
            if own is None:
                return None
            bias = place(weights[f"{name}.bias"]) if own.bias else None
            return Norm(place(weights[f"{name}.weight"]), bias, own.kind == "layer", own.epsilon)

        def linear(
            name: str, bias: bool, norm: Norm | None = None, activation: MlpSpec | None = None
        ) -> Linear[Matrix]:
            matrix = ops.pack(name, weights[f"{name}.weight"].detach(), norm)
            return Linear(
                matrix, place(weights[f"{name}.bias"]) if bias else None, norm, activation
            )

        def block(index: int) -> _Block[Matrix]:
            name, layer = f"blocks.{index}", spec.layers[index]
            mixer, mlp = layer.mixer, layer.mlp
            query_norm, key_norm = (norm(f"{name}.attn.{x}_norm", mixer.qk_norm) for x in "qk")
            return _Block(
                linear(f"{name}.attn.qkv", mixer.qkv_bias, norm(f"{name}.ln1", layer.mixer_norm)),
                Attention(mixer, index, query_norm, key_norm, rope_table(mixer.rope)),
                linear(f"{name}.attn.proj", mixer.projection_bias) if mixer.projection else None,
                linear(f"{name}.mlp.fc1", mlp.bias, norm(f"{name}.ln2", layer.mlp_norm), mlp),
                linear(f"{name}.mlp.fc2", mlp.bias),
            )

        self._ops = ops
        final_norm = norm("ln_final", spec.final_norm)
        tokens = linear("token_embedding", False, final_norm if spec.tied_head else None)
        self._tokens, self._positions = tokens.matrix, None
        if spec.positions == "learned":
            self._positions = place(weights["position_embedding.weight"])
        elif spec.positions == "sinusoidal":
            self._positions = place(sinusoids(torch.arange(spec.context), spec.dimension))
        self._blocks = [block(index) for index in range(len(spec.layers))]
        self._head = tokens if spec.tied_head else linear("head", spec.head_bias, final_norm)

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
