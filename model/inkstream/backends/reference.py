"""The float32 back end in plain torch: slow, simple, and the measure of the others' accuracy."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, rms_norm, scaled_dot_product_attention

from inkstream.backends.decoder import Attention, Convolution, Decoder, DeltaRule, Linear, Norm
from inkstream.backends.interface import PAGE_SIZE, Capacity, Span, Step
from inkstream.backends.pooling import pool
from inkstream.backends.reference_state import ReferenceState
from inkstream.backends.state import StateLayout, split_pages
from inkstream.functional import activate, causal_attention, split_heads
from inkstream.positions import rotate, rotations
from inkstream.sampling.draw import Drawn
from inkstream.sampling.reference import draw_token
from inkstream.spec import AttentionSpec, ModelSpec


class ReferenceBackend:
    name = "reference"
    precision = 32
    asynchronous = False
    speculation = None

    @torch.inference_mode(False)  # or the engine's thread could not write to the pool
    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, Tensor], capacity: Capacity, device: str
    ) -> None:
        self.context, self.vocab_size = spec.context, spec.vocab_size
        self.device, self._pooling = device, spec.pooling
        shapes = [(2, PAGE_SIZE, *each) for each in spec.kv_shapes]
        layout = StateLayout(spec, 4 * sum(map(prod, shapes)))
        self.capacity = capacity = replace(capacity, state_pages=layout.pages)
        self.pages = capacity.pages(spec.context, layout.page_bytes)
        self._pool = torch.empty(self.pages, layout.page_bytes // 4, device=device)
        self._kv = [each.transpose(0, 1) for each in split_pages(self._pool, shapes)]
        self._state = ReferenceState(layout, self._pool)
        self._decoder: Decoder[Tensor, Tensor] = Decoder(self, spec, weights)

    def launch(self, step: Step) -> Callable[[], list[Drawn]]:
        torch.set_num_threads(self.capacity.threads)  # a setting of the calling thread
        self._step = step
        for source, target in step.copies:
            self._pool[target] = self._pool[source]
        self._slots = [self._slots_of(span) for span in step.spans]
        self._positions = self._indices(
            [span.start + offset for span in step.spans for offset in range(len(span.tokens))]
        )
        offsets = torch.tensor([span.rope_offset for span in step.spans for _ in span.tokens])
        self._rotations = cache(partial(rotations, self._positions.cpu() + offsets))
        self._logits = self._decoder.forward()
        if self._pooling:
            drawn = pool(self._pooling, step, self._logits.cpu().numpy())
        else:
            drawn = [draw_token(*each) for each in zip(self._logits, step.draws, strict=True)]
        return lambda: drawn

    def logits(self) -> Tensor:
        return self._logits

    def close(self) -> None:
        """This back end has no threads of its own."""

    def pack(self, name: str, weight: Tensor, norm: Norm | None) -> Tensor:
        return weight.to(self.device, torch.float32, copy=True)

    def embed(self, role: str, tokens: Tensor, scale: float, positions: Tensor | None) -> Tensor:
        ids = self._indices([token for span in self._step.spans for token in span.tokens])
        x = tokens[ids].float()
        return x * scale if positions is None else x * scale + positions[self._positions]

    def linear(self, x: Tensor, layer: Linear[Tensor], residual: Tensor | None = None) -> Tensor:
        normed = self.normalize(x, layer.norm)
        y = self._product(x.copy_(normed) if layer.keeps_norm else normed, layer)
        if layer.activation:
            y = activate(y, layer.activation)
        if layer.cap:
            y = torch.tanh(y / layer.cap) * layer.cap
        return y if residual is None else residual + y

    def attend(self, qkv: Tensor, layer: Attention, residual: Tensor | None = None) -> Tensor:
        queries, keys, values = split_heads(qkv, layer.spec)  # [H, rows, D]
        queries = self.normalize(queries, layer.query_norm)
        keys = self.normalize(keys, layer.key_norm)
        if layer.spec.value_norm and layer.key_norm:
            values = rms_norm(values, [values.shape[-1]], eps=layer.key_norm.epsilon)
        if rope := layer.spec.rope:
            rotation = self._rotations(rope).to(self.device)
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
            if rope.query_growth:
                contexts = self._positions[:, None] // rope.original_context
                queries = queries * (1 + rope.query_growth * contexts.log1p())

        spans, kv = self._step.spans, self._kv[layer.layer]
        if layer.spec.stored_heads:
            written = [slots[span.start :] for span, slots in zip(spans, self._slots, strict=True)]
            pages, places = torch.cat(written).T
            kv[:, pages, places] = torch.stack([keys, values]).transpose(1, 2)
        mixed, window = [], layer.spec.window
        for own_queries, slots in zip(
            queries.split([len(span.tokens) for span in spans], dim=1), self._slots, strict=True
        ):
            if window:
                slots = slots[-(own_queries.shape[1] + window - 1) :]
            keys, values = kv[:, None, slots[:, 0], slots[:, 1]].transpose(2, 3)  # [1, H, P + T, D]
            mixed.append(_attention(own_queries[None], keys, values, layer.spec)[0])
        return torch.cat(mixed) if residual is None else residual + torch.cat(mixed)

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        return self._each_span(partial(self._state.convolve, layer=layer), x)

    def recur(self, x: Tensor, qkv: Tensor, layer: DeltaRule) -> Tensor:
        return self._each_span(partial(self._state.recur, layer=layer), x, qkv)

    def add_normed(
        self, x: Tensor, norm: Norm, residual: Tensor, scale: Tensor | None = None
    ) -> Tensor:
        total = residual + self.normalize(x, norm)
        return total if scale is None else total * scale

    def normalize(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        if norm.centered:
            return layer_norm(x, [x.shape[-1]], norm.weight, norm.bias, norm.epsilon)
        y = rms_norm(x, [x.shape[-1]], norm.weight, norm.epsilon)
        return y if norm.bias is None else y + norm.bias

    def gate(self, x: Tensor, factors: Tensor) -> Tensor:
        return x * factors

    def keep_drawn(self, x: Tensor) -> Tensor:
        return x[self._indices(self._step.drawn_rows)]

    def _product(self, x: Tensor, layer: Linear[Tensor]) -> Tensor:
        return linear(x, layer.matrix, layer.bias)

    def _each_span(self, operation: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        lengths = [len(span.tokens) for span in self._step.spans]
        parts = (each.split(lengths) for each in inputs)
        return torch.cat(list(map(operation, self._step.spans, *parts)))

    def _slots_of(self, span: Span) -> Tensor:
        """For each position up to the span's end, its page and its place there."""
        positions = torch.arange(span.start + len(span.tokens), device=self.device)
        pages = self._indices(list(span.pages))[positions // PAGE_SIZE]
        return torch.stack([pages, positions % PAGE_SIZE], dim=1)

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
    """[B, H, T, D] -> [B, T, H x D]."""
    if spec.causal:
        return causal_attention(queries, keys, values, spec.scale, window=spec.window)
    mixed = scaled_dot_product_attention(queries, keys, values, scale=spec.scale, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)
