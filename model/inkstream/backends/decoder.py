"""The inference pass, written once over the few operations that each back end supplies.

A step's rows are the tokens of all its spans, end to end. Only the mixers know which rows belong
together. A back end may run the pass at every step, or record it once and replay it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from inkstream import reproducible
from inkstream.positions import sinusoid_table
from inkstream.spec import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    LayerInputSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    RecurrentSpec,
)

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
    head: bool = False  # the result is the logits
    cap: float | None = None  # a soft cap of the result
    keeps_norm: bool = False  # the normed input replaces the input, in place


@dataclass(frozen=True)
class Attention:
    """Norm and rotate queries and keys, store keys and values, and attend over the pages."""

    spec: AttentionSpec
    layer: int  # whose part of the KV cache it reads
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True)
class Convolution:
    """If `gated`, the whole of a `ConvolutionSpec`. Or else of the first columns, with a SiLU."""

    layer: int
    filters: Tensor  # [taps, channels], with the newest position's last
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class DeltaRule:
    spec: DeltaRuleSpec
    layer: int
    convolution: Convolution
    rates: Tensor  # [heads]
    step_bias: Tensor  # [heads]
    gain: Tensor  # [value size], of the norm


class Operations(Protocol[Rows, Matrix]):
    """An operation adds its result to `residual` if it is given one, and may do so in place.

    Any other result of a product or a mixer has been read by the time that the same operation
    next runs without a residual, so its memory can be used again.
    """

    device: str

    def pack(self, name: str, weight: Tensor, norm: Norm | None) -> Matrix:
        """Convert a matrix. Its inputs come from `norm`, which hints at their sizes."""

    def embed(self, role: str, tokens: Matrix, scale: float, positions: Tensor | None) -> Rows:
        """Each row's token vector times `scale`, plus its row of `positions` [context, C].

        Calls with the same `role` may share their memory.
        """

    def linear(self, x: Rows, layer: Linear[Matrix], residual: Rows | None = None) -> Rows: ...

    def attend(self, qkv: Rows, layer: Attention, residual: Rows | None = None) -> Rows: ...

    def convolve(self, x: Rows, layer: Convolution) -> Rows:
        """Like `recur`, this moves on the layer's part of each span's state."""

    def recur(self, x: Rows, qkv: Rows, layer: DeltaRule) -> Rows:
        """`qkv` is the convolution of the product `x`."""

    def add_normed(self, x: Rows, norm: Norm, residual: Rows, scale: Tensor | None = None) -> Rows:
        """`residual` plus the norm of a product `x`, all times the one number in `scale`."""

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        """The norm of the residual stream, in float32. It may be made in place."""

    def gate(self, x: Rows, factors: Rows) -> Rows:
        """An activated product `x` times `factors`, as the input of another product."""

    def keep_drawn(self, x: Rows) -> Rows:
        """Only the step's `drawn_rows`."""


@dataclass(frozen=True)
class _LayerInput(Generic[Matrix]):
    """The parts of a `LayerInputSpec` in one layer."""

    tokens: Matrix
    tokens_scale: float
    from_first: Linear[Matrix]
    norm: Norm
    gate: Linear[Matrix]
    proj: Linear[Matrix]
    post_norm: Norm | None


@dataclass(frozen=True)
class _Mixer(Generic[Matrix]):
    input: Linear[Matrix]
    core: Attention | Convolution | DeltaRule
    proj: Linear[Matrix] | None
    gate: Linear[Matrix] | None = None


@dataclass(frozen=True)
class _Block(Generic[Matrix]):
    mixer: _Mixer[Matrix]
    fc1: Linear[Matrix]
    fc2: Linear[Matrix]
    post_ln1: Norm | None
    post_ln2: Norm | None
    scale: Tensor | None


class Decoder(Generic[Rows, Matrix]):
    """A model's weights in a back end's form. `weights` has the names of `GPT.state_dict()`."""

    def __init__(
        self, ops: Operations[Rows, Matrix], spec: ModelSpec, weights: Mapping[str, Tensor]
    ) -> None:
        def place(tensor: Tensor) -> Tensor:
            return tensor.detach().to(ops.device, torch.float32, copy=True).contiguous()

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

        def attending(index: int, own: AttentionSpec, ln1: Norm | None) -> _Mixer[Matrix]:
            name, stores = f"blocks.{index}.attn", own.kv_layer is None
            gate = MlpSpec(own.heads * own.head_size, "sigmoid", False, own.qkv_bias)
            own_room = index if own.causal else 0
            return _Mixer(
                linear(f"{name}.{'qkv' if stores else 'q'}", own.qkv_bias, ln1),
                Attention(
                    own,
                    own_room if own.kv_layer is None else own.kv_layer,
                    norm(f"{name}.q_norm", own.qk_norm),
                    norm(f"{name}.k_norm", own.qk_norm if stores else None),
                ),
                linear(f"{name}.proj", own.projection_bias) if own.projection else None,
                linear(f"{name}.gate", gate.bias, ln1, gate) if own.gated else None,
            )

        def recurrent(index: int, own: RecurrentSpec, ln1: Norm | None) -> _Mixer[Matrix]:
            name, core = f"blocks.{index}.recurrent", None
            filters = place(weights[f"{name}.conv.weight"][:, 0].T)
            bias = place(weights[f"{name}.conv.bias"]) if own.bias else None
            convolution = Convolution(index, filters, bias, gated=isinstance(own, ConvolutionSpec))
            if isinstance(own, DeltaRuleSpec):
                step_bias, gain = (
                    place(weights[f"{name}.{part}"]) for part in ("dt_bias", "norm.weight")
                )
                log_rates = weights[f"{name}.A_log"].float().tolist()
                rates = step_bias.new_tensor([*map(reproducible.exp, log_rates)])
                core = DeltaRule(own, index, convolution, rates, step_bias, gain)
            first, last = linear(f"{name}.input", own.bias, ln1), linear(f"{name}.proj", own.bias)
            return _Mixer(first, core or convolution, last)

        def block(index: int) -> _Block[Matrix]:
            name, layer = f"blocks.{index}", spec.layers[index]
            mixer, mlp, ln1 = layer.mixer, layer.mlp, norm(f"{name}.ln1", layer.mixer_norm)
            first = (
                attending(index, mixer, ln1)
                if isinstance(mixer, AttentionSpec)
                else recurrent(index, mixer, ln1)
            )
            fc1 = linear(f"{name}.mlp.fc1", mlp.bias, norm(f"{name}.ln2", layer.mlp_norm), mlp)
            return _Block(
                replace(first, input=replace(first.input, keeps_norm=layer.normed_stream)),
                replace(fc1, keeps_norm=layer.normed_stream),
                linear(f"{name}.mlp.fc2", mlp.bias),
                norm(f"{name}.post_ln1", layer.post_norm),
                norm(f"{name}.post_ln2", layer.post_norm),
                place(weights[f"{name}.layer_scalar"]) if layer.scaled else None,
            )

        def layer_inputs(own: LayerInputSpec) -> list[_LayerInput[Matrix]]:
            tables = weights["layer_inputs.embedding.weight"].detach().split(own.width, dim=1)
            projections = weights["layer_inputs.proj.weight"].detach().split(own.width)
            # Both parts are divided by the root of 2. The projection is also divided by the root
            # of the dimension, which its norm undoes except in the epsilon.
            gain = place(weights["layer_inputs.ln.weight"]) / math.sqrt(2)
            shared_norm = Norm(gain, None, False, own.norm.epsilon * spec.dimension)
            activation = MlpSpec(own.width, own.activation, False, False, large_activations=True)
            return [
                _LayerInput(
                    ops.pack("layer_inputs.embedding", table, None),
                    math.sqrt(own.width / 2),
                    Linear(ops.pack("layer_inputs.proj", projection, None), None),
                    shared_norm,
                    linear(f"blocks.{index}.input.gate", False, activation=activation),
                    linear(f"blocks.{index}.input.proj", False),
                    norm(f"blocks.{index}.input.post_ln", own.norm),
                )
                for index, (table, projection) in enumerate(zip(tables, projections, strict=True))
            ]

        self._ops, self._embedding_scale = ops, spec.embedding_scale
        final_norm = norm("ln_final", spec.final_norm)
        assert final_norm
        is_head = spec.tied_head and not spec.pooling
        tokens = linear("token_embedding", False, final_norm if is_head else None)
        self._tokens, self._positions = tokens.matrix, None
        if spec.positions == "learned":
            self._positions = place(weights["position_embedding.weight"])
        elif spec.positions == "sinusoidal":
            self._positions = place(sinusoid_table(spec.context, spec.dimension))
        self._blocks = [block(index) for index in range(len(spec.layers))]
        self._layer_inputs = layer_inputs(spec.layer_inputs) if spec.layer_inputs else []
        head = tokens if spec.tied_head else linear("head", spec.head_bias, final_norm)
        self._ending = final_norm if spec.pooling else replace(head, head=True, cap=spec.logit_cap)
        self._drops_rows = spec.pooling is None or spec.pooling.last_only

    def forward(self) -> Rows:
        """The logits of the step's drawn rows, or the rows that an embedding model pools."""
        ops, embedding = self._ops, (self._tokens, self._embedding_scale, self._positions)
        x = ops.embed("stream", *embedding)
        first = ops.embed("first", *embedding) if self._layer_inputs else x
        for index, block in enumerate(self._blocks):
            # Past the last mixer, rows no longer affect each other: drop those nobody reads.
            drops = self._drops_rows and block is self._blocks[-1]
            keep = ops.keep_drawn if drops else lambda rows: rows
            x = self._mix(x, block.mixer, block.post_ln1, keep)
            last, hidden = (block.fc2, block.post_ln2), ops.linear(x, block.fc1)
            if self._layer_inputs:
                x, own = self._add(hidden, *last, x), self._layer_inputs[index]
                vectors = ops.embed("layer input", own.tokens, own.tokens_scale, None)
                vectors = keep(ops.add_normed(ops.linear(first, own.from_first), own.norm, vectors))
                last, hidden = (own.proj, own.post_norm), ops.gate(ops.linear(x, own.gate), vectors)
            x = self._add(hidden, *last, x, block.scale)
        if isinstance(self._ending, Norm):
            return ops.normalize(x, self._ending)
        return ops.linear(x, self._ending)

    def _mix(
        self, x: Rows, mixer: _Mixer[Matrix], post_norm: Norm | None, keep: Callable[[Rows], Rows]
    ) -> Rows:
        """The residual stream after a layer's first branch."""
        ops, core = self._ops, mixer.core
        product = ops.linear(x, mixer.input)
        if isinstance(core, Convolution):
            mixed = ops.convolve(product, core)
        elif isinstance(core, DeltaRule):
            mixed = ops.recur(product, ops.convolve(product, core.convolution), core)
        else:
            mixed = ops.attend(product, core, None if mixer.proj else x)
        if mixer.proj is None:
            return keep(mixed)
        mixed, x = keep(mixed), keep(x)
        if mixer.gate:
            mixed = ops.gate(ops.linear(x, mixer.gate), mixed)
        return self._add(mixed, mixer.proj, post_norm, x)

    def _add(
        self,
        x: Rows,
        layer: Linear[Matrix],
        post_norm: Norm | None,
        residual: Rows,
        scale: Tensor | None = None,
    ) -> Rows:
        """End a branch: add its last product to the residual stream."""
        if post_norm is None:
            return self._ops.linear(x, layer, residual)
        return self._ops.add_normed(self._ops.linear(x, layer), post_norm, residual, scale)
