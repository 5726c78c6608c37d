"""The float32 back end in plain torch: slow, simple, and the measure of the others' accuracy."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, rms_norm

from inkstream.backends.decoder import Attention, Decoder, Linear, Norm
from inkstream.backends.interface import PAGE_SIZE, Capacity, Span, Step
from inkstream.functional import activate, causal_attention, split_heads
from inkstream.positions import rotate, rotations
from inkstream.sampling.draw import Drawn
from inkstream.sampling.reference import draw_token
from inkstream.spec import ModelSpec


class ReferenceBackend:
    name = "reference"
    precision = 32
    asynchronous = False

    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, Tensor], capacity: Capacity, device: str
    ) -> None:
        self.context, self.vocab_size = spec.context, spec.vocab_size
        self.capacity = capacity
        self.device = device
        shapes = [(layer.mixer.stored_heads, layer.mixer.head_size) for layer in spec.layers]
        self.pages = capacity.pages(spec.context, 2 * PAGE_SIZE * sum(map(prod, shapes)) * 4)
        self._kv = [torch.empty(2, self.pages * PAGE_SIZE, *each, device=device) for each in shapes]
        self._decoder: Decoder[Tensor, Tensor] = Decoder(self, spec, weights)

    def launch(self, step: Step) -> Callable[[], list[Drawn]]:
        torch.set_num_threads(self.capacity.threads)  # a setting of the calling thread
        self._step = step
        self._slots = [self._slots_of(span) for span in step.spans]
        self._positions = self._indices(
            [span.start + offset for span in step.spans for offset in range(len(span.tokens))]
        )
        self._rotations = cache(partial(rotations, self._positions.cpu()))
        self._logits = self._decoder.forward()
        drawn = [draw_token(row, draw) for row, draw in zip(self._logits, step.draws, strict=True)]
        return lambda: drawn

    def logits(self) -> Tensor:
        return self._logits

    def close(self) -> None:
        """This back end has no threads of its own."""

    def pack(self, name: str, weight: Tensor, norm: Norm | None) -> Tensor:
        return weight.to(self.device, torch.float32, copy=True)

    def embed(self, role: str, tokens: Tensor, scale: float, positions: Tensor | None) -> Tensor:
        x = tokens[self._indices([token for span in self._step.spans for token in span.tokens])]
        return x * scale if positions is None else x * scale + positions[self._positions]

    def linear(self, x: Tensor, layer: Linear[Tensor], residual: Tensor | None = None) -> Tensor:
        y = linear(self._norm(x, layer.norm), layer.matrix, layer.bias)
        if layer.activation:
            y = activate(y, layer.activation)
        if layer.cap:
            y = torch.tanh(y / layer.cap) * layer.cap
        return y if residual is None else residual + y

    def attend(self, qkv: Tensor, layer: Attention, residual: Tensor | None = None) -> Tensor:
        queries, keys, values = split_heads(qkv, layer.spec)  # [H, rows, D]
        queries, keys = self._norm(queries, layer.query_norm), self._norm(keys, layer.key_norm)
        if layer.spec.value_norm and layer.key_norm:
            values = rms_norm(values, [values.shape[-1]], eps=layer.key_norm.epsilon)
        if layer.spec.rope:
            rotation = self._rotations(layer.spec.rope).to(self.device)
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)

        spans, kv = self._step.spans, self._kv[layer.layer]
        if layer.spec.stored_heads:
            written = [slots[span.start :] for span, slots in zip(spans, self._slots, strict=True)]
            kv[:, torch.cat(written)] = torch.stack([keys, values]).transpose(1, 2)
        mixed, window = [], layer.spec.window
        for own_queries, slots in zip(
            queries.split([len(span.tokens) for span in spans], dim=1), self._slots, strict=True
        ):
            if window:
                slots = slots[-(own_queries.shape[1] + window - 1) :]
            keys, values = kv[:, None, slots].transpose(2, 3)  # [1, H, P + T, D]
            mixed.append(
                causal_attention(own_queries[None], keys, values, layer.spec.scale, window=window)[
                    0
                ]
            )
        return torch.cat(mixed) if residual is None else residual + torch.cat(mixed)

    def add_normed(
        self, x: Tensor, norm: Norm, residual: Tensor, scale: Tensor | None = None
    ) -> Tensor:
        total = residual + self._norm(x, norm)
        return total if scale is None else total * scale

    def gate(self, x: Tensor, factors: Tensor) -> Tensor:
        return x * factors

    def keep_drawn(self, x: Tensor) -> Tensor:
        return x[self._indices(self._step.drawn_rows)]

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        if norm.centered:
            return layer_norm(x, [x.shape[-1]], norm.weight, norm.bias, norm.epsilon)
        y = rms_norm(x, [x.shape[-1]], norm.weight, norm.epsilon)
        return y if norm.bias is None else y + norm.bias

    def _slots_of(self, span: Span) -> Tensor:
        """Where each position up to the span's end lives in the pool."""
        positions = torch.arange(span.start + len(span.tokens), device=self.device)
        return self._indices(span.pages)[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)
