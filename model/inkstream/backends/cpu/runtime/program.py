"""Packs the weights, and records the inference pass as instructions for the kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.formats.aware import Samples, pack_aware
from inkstream.backends.cpu.formats.packing import pack
from inkstream.backends.cpu.image import Image, Rope, placeholder
from inkstream.backends.cpu.kernels.kv_cache import layer_offsets
from inkstream.backends.cpu.records import (
    INSTRUCTION,
    ActivationCode,
    Kind,
    Record,
    Records,
    new_record,
)
from inkstream.backends.cpu.simd.vectors import LANES, padded
from inkstream.backends.decoder import Attention, Convolution, Decoder, DeltaRule, Linear, Norm
from inkstream.backends.state import StateLayout
from inkstream.positions import rotary_frequencies
from inkstream.spec import MlpSpec, ModelSpec, RopeSpec


@dataclass(frozen=True)
class Rows:
    address: int
    width: int
    stride: int
    drawn_only: bool
    activation: MlpSpec | None = None  # left to the next product, which reads each row anyway
    factors: "Rows | None" = None  # likewise: they multiply the activated rows


class Recorder:
    """The `Operations` of the CPU back end. Each only appends instructions to the program."""

    device = "cpu"

    def __init__(self, spec: ModelSpec, threads: int = 1) -> None:
        self._spec, self._threads = spec, threads
        self._first_matrices: dict[int, Record] = {}
        self._kv_offsets = layer_offsets(spec)
        self.layout = StateLayout(spec, self._kv_offsets[-1])
        self._arena = Arena()
        self._keep = self._arena.keep
        self._buffers: dict[tuple[str, int], int] = {}
        self._ropes: dict[RopeSpec, int] = {}

    def record(
        self,
        weights: Mapping[str, Tensor],
        bits_of: Callable[[str], int],
        samples: Samples | None = None,
    ) -> Records:
        """A program of the whole pass, and then any draw.

        Each call packs the matrices anew, but tokens are always embedded from the first call's.
        4-bit matrices take their inputs out of `samples`.
        """
        self._bits_of, self._samples, self._numbers = bits_of, samples or {}, count()
        self._instructions: list[Record] = []
        output = Decoder(self, self._spec, weights).forward()
        if self._spec.pooling is None:
            self._record(Kind.DRAW, output, output)
        return np.array(self._instructions, INSTRUCTION)

    def image(self, programs: dict[str, Records]) -> Image:
        """Recorded programs with their memory, which is not copied. More may be recorded later."""
        buffers = {address: 4 * _stride(width) for (_, width), address in self._buffers.items()}
        ropes = {address: _table_of(rope) for rope, address in self._ropes.items()}
        return Image(programs, self._arena.contents(), buffers, ropes)

    def pack(self, name: str, weight: Tensor, norm: Norm | None) -> Record:
        number, bits = next(self._numbers), self._bits_of(name)
        if bits != 4:
            matrix = pack(weight, norm, bits, self._arena)
        elif number in self._first_matrices and number not in self._samples:
            return self._first_matrices[number]  # it only embeds
        else:
            matrix = pack_aware(weight, self._samples.pop(number, None), self._arena, self._threads)
        matrix.number = number
        self._first_matrices.setdefault(number, matrix)
        return matrix

    def embed(self, role: str, tokens: Record, scale: float, positions: Tensor | None) -> Rows:
        x, table = self._rows(role, tokens.inputs, drawn_only=False), self._keep(positions)
        tokens = self._first_matrices[tokens.number]
        self._record(Kind.EMBED, x, x, matrix=tokens, scale=scale, position_table=table)
        return x

    def linear(self, x: Rows, layer: Linear[Record], residual: Rows | None = None) -> Rows:
        y = residual or self._rows("product", layer.matrix.outputs, x.drawn_only)
        matrix, bias, cap = layer.matrix, self._keep(layer.bias), layer.cap or 0
        self._record(Kind.QUANTIZE, x, y, layer.norm, matrix=matrix, keeps_norm=layer.keeps_norm)
        self._record(
            Kind.MULTIPLY, x, y, matrix=matrix, bias=bias, cap=cap, accumulate=y is residual
        )
        if not (mlp := layer.activation):
            return y
        factors = replace(y, address=y.address + 4 * mlp.width) if mlp.gated else None
        return replace(y, width=mlp.width, activation=mlp, factors=factors)

    def attend(self, qkv: Rows, layer: Attention, residual: Rows | None = None) -> Rows:
        spec = layer.spec
        mixed = residual or self._rows("mixed", spec.heads * spec.head_size, drawn_only=False)
        shared = {
            "heads": spec.heads,
            "key_heads": spec.key_heads,
            "head_size": spec.head_size,
            "scale": spec.scale,
            "window": spec.window or self._spec.context,
            "accumulate": mixed is residual,
            "kv_offset": self._kv_offsets[layer.layer],
            "value_norm": spec.value_norm,
            "bidirectional": not spec.causal,
        }
        if rope := spec.rope:
            shared |= {
                "position_table": self._ropes.setdefault(rope, self._unused_address()),
                "rope_width": rope.width,
                "original_context": rope.original_context,
            }
        if spec.stored_heads:
            self._record(Kind.STORE, qkv, mixed, layer.key_norm, **shared)
        growth = rope.query_growth if rope else 0
        self._record(Kind.ATTEND, qkv, mixed, layer.query_norm, query_growth=growth, **shared)
        self._record(Kind.MERGE, qkv, mixed, None, **shared)
        return mixed

    def convolve(self, x: Rows, layer: Convolution) -> Rows:
        (taps, channels), cells = layer.filters.shape, self.layout.layers[layer.layer]
        y = self._rows("convolved", channels, drawn_only=False)
        self._record(
            Kind.CONVOLVE,
            x,
            y,
            filters=self._keep(pad(layer.filters, (0, padded(channels) - channels))),
            bias=self._keep(layer.bias),
            taps=taps,
            gated=layer.gated,
            first_cell=cells.first,
            ring=cells.ring,
            group=cells.group,
            heads=cells.groups,
        )
        return y

    def recur(self, x: Rows, qkv: Rows, layer: DeltaRule) -> Rows:
        spec, y = layer.spec, self._rows("mixed", layer.spec.width, drawn_only=False)
        self._record(
            Kind.RECUR,
            replace(qkv, factors=replace(x, address=x.address + 4 * spec.channels)),
            y,
            Norm(layer.gain, None, False, spec.epsilon),
            heads=spec.heads,
            key_heads=spec.key_heads,
            key_size=spec.key_size,
            rates=self._keep(layer.rates),
            bias=self._keep(layer.step_bias),
            first_cell=self.layout.layers[layer.layer].first_strip,
        )
        return y

    def add_normed(self, x: Rows, norm: Norm, residual: Rows, scale: Tensor | None = None) -> Rows:
        factor = 1 if scale is None else scale.item()
        self._record(Kind.ADD_NORMED, x, residual, norm, scale=factor, accumulate=True)
        return residual

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        self._record(Kind.ADD_NORMED, x, x, norm, scale=1)
        return x

    def gate(self, x: Rows, factors: Rows) -> Rows:
        return replace(x, factors=factors)

    def keep_drawn(self, x: Rows) -> Rows:
        kept = self._rows(f"drawn from {x.address}", x.width, drawn_only=True)
        self._record(Kind.KEEP_DRAWN, x, kept)
        return kept

    def _record(self, kind: Kind, x: Rows, y: Rows, norm: Norm | None = None, **rest: Any) -> None:
        op = new_record(INSTRUCTION, kind=kind, drawn_only=y.drawn_only, **rest)
        op.source, op.source_stride, op.inputs = x.address, x.stride, x.width
        op.target, op.target_stride, op.outputs = y.address, y.stride, y.width
        if mlp := x.activation:
            op.activation = ActivationCode[mlp.activation.upper()]
        if x.factors:
            op.factors, op.factors_stride = x.factors.address, x.factors.stride
        if norm:
            op.norm_weight, op.norm_bias = self._keep(norm.weight), self._keep(norm.bias)
            op.centered, op.epsilon = norm.centered, norm.epsilon
        self._instructions.append(op)

    def _rows(self, role: str, width: int, drawn_only: bool) -> Rows:
        address = self._buffers.setdefault((role, width), self._unused_address())
        return Rows(address, width, _stride(width), drawn_only)

    def _unused_address(self) -> int:
        return placeholder(len(self._buffers) + len(self._ropes))


def _table_of(rope: RopeSpec) -> Rope:
    short, long = (rotary_frequencies(rope, torch.device("cpu"), each) for each in (False, True))
    switch = rope.original_context if rope.long_divisors else 0
    return Rope(short.tolist(), rope.gain, switch, long.tolist())


def _stride(width: int) -> int:
    """The extra vector lets kernels read past a row's end, and spreads rows over the cache."""
    return padded(width) + LANES
