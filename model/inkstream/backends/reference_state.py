"""The recurrent layers of the reference back end, one span and one position at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus

from inkstream.backends.decoder import Convolution, DeltaRule
from inkstream.backends.interface import Span
from inkstream.backends.state import StateLayout
from inkstream.spec import L2_EPSILON, STRIP


class ReferenceState:
    def __init__(self, layout: StateLayout, pool: Tensor) -> None:
        """`pool` is float32 [pages, a page's size]."""
        self._layout = layout
        shape = layout.cells_per_page, layout.cell
        self._cells = pool[:, : shape[0] * shape[1]].unflatten(1, shape)

    def convolve(self, span: Span, x: Tensor, layer: Convolution) -> Tensor:
        (taps, channels), own = layer.filters.shape, self._layout.layers[layer.layer]
        if layer.gated:
            before, after, x = x.chunk(3, dim=1)
            x = before * x
        cells = self._index(span, own.first, own.groups, own.ring * own.group)
        ring = self._cells[cells].unflatten(1, (own.ring, -1)).transpose(0, 1).flatten(1)
        outputs = []
        for position, row in enumerate(x[:, :channels], span.start):
            total = row * layer.filters[-1] + (0 if layer.bias is None else layer.bias)
            for back in range(1, min(taps, position + 1)):
                total += ring[(position - back) % own.ring, :channels] * layer.filters[-1 - back]
            ring[position % own.ring] = pad(row, (0, ring.shape[1] - channels))
            outputs.append(total)
        self._cells[cells] = ring.unflatten(1, (own.groups, -1)).transpose(0, 1).flatten(1)
        return after * torch.stack(outputs) if layer.gated else silu(torch.stack(outputs))

    def recur(self, span: Span, x: Tensor, qkv: Tensor, layer: DeltaRule) -> Tensor:
        spec, first = layer.spec, self._layout.layers[layer.layer].first_strip
        gates, strengths, steps = x[:, spec.channels :].split([spec.width, *[spec.heads] * 2], 1)
        decays = torch.exp(-layer.rates * softplus(steps + layer.step_bias))
        pairs = qkv[:, : -spec.width].unflatten(1, (2, spec.key_heads, -1))
        pairs = pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + L2_EPSILON)
        pairs = pairs.repeat_interleave(spec.heads // spec.key_heads, dim=2)
        values = qkv[:, -spec.width :].unflatten(1, (spec.heads, -1))

        cells = self._index(span, first, spec.width // STRIP, spec.key_size * STRIP)
        strips = self._cells[cells].view(spec.heads, -1, spec.key_size, STRIP)
        memory = strips.transpose(1, 2).flatten(2)  # [heads, key size, value size]
        if span.start == 0:
            memory = torch.zeros_like(memory)
        outputs = []
        for (query, key), value, decay, strength in zip(
            pairs, values, decays, strengths.sigmoid(), strict=True
        ):
            memory = memory * decay[:, None, None]
            error = value - (key[:, None] @ memory)[:, 0]
            memory = memory + key[:, :, None] * (strength[:, None] * error)[:, None]
            outputs.append((query[:, None] @ memory)[:, 0] * spec.key_size**-0.5)
        strips = memory.unflatten(2, (-1, STRIP)).transpose(1, 2)
        self._cells[cells] = strips.reshape(-1, spec.key_size * STRIP)
        mixed = rms_norm(torch.stack(outputs), [spec.value_size], layer.gain, spec.epsilon)
        return mixed.flatten(1) * silu(gates)

    def _index(self, span: Span, first: int, count: int, size: int) -> tuple[Tensor, Tensor, slice]:
        """Of the first `size` numbers in each of some cells."""
        device, per_page = self._cells.device, self._layout.cells_per_page
        cells = torch.arange(first, first + count, device=device)
        pages = torch.tensor(span.state, device=device)[cells // per_page]
        return pages, cells % per_page, slice(size)
