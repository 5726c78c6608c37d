"""Packs the weights, and records the inference pass as instructions for the kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inkstream.backends.cpu.formats.packing import pack
from inkstream.backends.cpu.kernels.kv_cache import layer_offsets
from inkstream.backends.cpu.records import INSTRUCTION, ActivationCode, Kind, Record, new_record
from inkstream.backends.cpu.runtime.arena import Arena
from inkstream.backends.cpu.simd.vectors import LANES, padded
from inkstream.backends.decoder import Attention, Linear, Norm
from inkstream.spec import MlpSpec, ModelSpec


@dataclass(frozen=True)
class Rows:
    address: int
    width: int
    stride: int
    drawn_only: bool
    activation: MlpSpec | None = None
    """The activation is left to the next product, which reads each row anyway."""

    def as_source(self) -> dict[str, int]:
        return {"source": self.address, "source_stride": self.stride, "inputs": self.width}

    def as_target(self) -> dict[str, int]:
        return {"target": self.address, "target_stride": self.stride, "outputs": self.width}


class Recorder:
    """The `Operations` of the CPU back end. Each computes nothing, and notes what is to be done."""

    device = "cpu"

    def __init__(
        self, spec: ModelSpec, bits_of: Callable[[str], int], max_rows: int, arena: Arena
    ) -> None:
        self._context = spec.context
        self._kv_offsets = layer_offsets(spec)
        self._bits_of = bits_of
        self._max_rows = max_rows
        self._arena = arena
        self._keep = cache(arena.keep)  # layers share their RoPE tables
        self._buffers: dict[tuple[str, int], int] = {}
        self._instructions: list[Record] = []

    def program(self, logits: Rows) -> NDArray[np.void]:
        """What has been recorded, and then the draw."""
        self._record(Kind.DRAW, logits, **logits.as_source())
        return np.array(self._instructions, INSTRUCTION)

    def pack(self, name: str, weight: Tensor, norm: Norm | None) -> Record:
        return pack(weight, norm, self._bits_of(name), self._arena)

    def embed(self, tokens: Record, positions: Tensor | None) -> Rows:
        x = self._rows("residual", tokens.inputs, drawn_only=False)
        self._record(
            Kind.EMBED,
            x,
            **x.as_target(),
            matrix=tokens,
            position_table=self._keep(positions),
        )
        return x

    def linear(self, x: Rows, layer: Linear[Record], residual: Rows | None = None) -> Rows:
        y = residual or self._rows("product", layer.matrix.outputs, x.drawn_only)
        mlp = x.activation
        self._record(
            Kind.QUANTIZE,
            x,
            **x.as_source(),
            **self._norm_fields(layer.norm),
            activation=ActivationCode[mlp.activation.upper() if mlp else "NONE"],
            gated=mlp is not None and mlp.gated,
            matrix=layer.matrix,
        )
        self._record(
            Kind.MULTIPLY,
            x,
            **y.as_target(),
            matrix=layer.matrix,
            bias=self._keep(layer.bias),
            accumulate=residual is not None,
        )
        mlp = layer.activation
        return replace(y, width=mlp.width, activation=mlp) if mlp else y

    def attend(self, qkv: Rows, layer: Attention, residual: Rows | None = None) -> Rows:
        spec = layer.spec
        mixed = residual or self._rows("mixed", spec.heads * spec.head_size, drawn_only=False)
        shared = qkv.as_source() | {
            "heads": spec.heads,
            "key_heads": spec.key_heads,
            "head_size": spec.head_size,
            "kv_offset": self._kv_offsets[layer.layer],
            "position_table": self._keep(layer.rotations),
        }
        self._record(Kind.STORE, qkv, **shared, **self._norm_fields(layer.key_norm))
        self._record(
            Kind.ATTEND,
            qkv,
            **shared,
            **self._norm_fields(layer.query_norm),
            **mixed.as_target(),
            scale=spec.scale,
            window=spec.window or self._context,
            accumulate=residual is not None,
        )
        return mixed

    def keep_drawn(self, x: Rows) -> Rows:
        kept = self._rows(f"drawn from {x.address}", x.width, drawn_only=True)
        self._record(Kind.KEEP_DRAWN, kept, **x.as_source(), **kept.as_target())
        return kept

    def _record(self, kind: Kind, over: Rows, **fields: object) -> None:
        record = new_record(INSTRUCTION, kind=kind, drawn_only=over.drawn_only, **fields)
        self._instructions.append(record)

    def _rows(self, role: str, width: int, drawn_only: bool) -> Rows:
        # The extra vector lets kernels read past a row's end, and spreads rows over the cache.
        stride = padded(width) + LANES
        if (role, width) not in self._buffers:
            self._buffers[role, width] = self._arena.reserve_lazily(4 * self._max_rows * stride)
        return Rows(self._buffers[role, width], width, stride, drawn_only)

    def _norm_fields(self, norm: Norm | None) -> dict[str, float]:
        if norm is None:
            return {}
        return {
            "norm_weight": self._keep(norm.weight),
            "norm_bias": self._keep(norm.bias),
            "centered": norm.spec.kind == "layer",
            "epsilon": norm.spec.epsilon,
        }
