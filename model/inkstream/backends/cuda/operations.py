"""The decoder's operations and the draw, as launches of kernels over buffers that never move.

The residual stream, the queries, keys and values before they are stored, and the logits are
float32. Whatever a product reads is float16.
"""

from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from inkstream.backends.cuda.gpu import Gpu
from inkstream.backends.cuda.kernels import attention, products, recurrence, rows, sampler
from inkstream.backends.cuda.messages import (
    FEWEST_FOR_LARGE_BLOCKS,
    HEAD_WORDS,
    SEGMENT,
    Bucket,
    Inputs,
    bucket_of,
    layout,
)
from inkstream.backends.cuda.tuning import FEW_ROWS, Tuning
from inkstream.backends.decoder import Attention, Convolution, DeltaRule, Linear, Norm
from inkstream.backends.interface import MEBIBYTE, PAGE_SIZE, Capacity, pages_for
from inkstream.backends.packed_draws import DRAW_FIELDS, RESULT_WORDS
from inkstream.backends.state import StateLayout, split_pages
from inkstream.positions import rotary_frequencies, rotations
from inkstream.spec import ModelSpec, RopeSpec

MOST_SPLITS = 8
MOST_BLOCKS_AT_ONCE = 64
SAMPLER_TILE = 4096
NO_NORM = None, None, False, 0.0
LARGEST_ROPE_TABLE = 64 * MEBIBYTE
"""In place of a larger one, the kernel computes each row's cosines and sines."""
LARGE_UNIT = 64
"""Activations that may pass float16's range are stored in this unit, which reaches 4 million."""


class Rows(NamedTuple):
    values: Tensor  # with room for as many rows as can be real
    real: Tensor  # on the device: how many of the rows are real
    unit: int = 1  # what a stored 1 stands for


class Operations:
    """Buffers are made on first use, so that only the first pass allocates."""

    def __init__(self, gpu: Gpu, spec: ModelSpec, capacity: Capacity, tuning: Tuning) -> None:
        largest = bucket_of(capacity.max_rows, spec.context)
        self.device = str(gpu.device)
        self._gpu = gpu
        self._spec = spec
        self._tuning = tuning
        self._most_rows, self._most_draws = largest.rows, capacity.max_draws
        self.matrices: list[Tensor] = []
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        ropes = {each.rope for each in spec.attentions}
        self._angles = {rope: self._angles_of(rope) for rope in ropes}

        self.block_rows = self._rows_in(16), self._rows_in(tuning.prompt_lanes)
        self._splits = min(MOST_SPLITS, next_power_of_2(cdiv(spec.context, SEGMENT)))
        self._sampler_tile = min(SAMPLER_TILE, max(128, next_power_of_2(spec.vocab_size)))

        self._kv_shapes = [(heads, 2, PAGE_SIZE, size) for heads, size in spec.kv_shapes]
        self.layout = StateLayout(spec, 2 * sum(map(prod, self._kv_shapes)))
        most_pages = self.layout.pages + pages_for(spec.context)
        words = layout(largest.rows).pages.start + capacity.max_batch * most_pages
        self.inputs = torch.zeros(words, dtype=torch.int32, device=self.device)
        words = HEAD_WORDS + self._most_draws * len(DRAW_FIELDS)
        self.draws = torch.zeros(words, dtype=torch.int32, device=self.device)
        self.results = self._buffer("results", RESULT_WORDS, dtype=torch.int32)
        self.select(largest)
        self.allocate_pool(2)  # one page would have no stride, for which kernels are compiled

    def allocate_pool(self, pages: int) -> None:
        empty = partial(torch.empty, dtype=torch.float16, device=self.device)
        if self.layout.pages:  # a state needs whole pages. Without one, a layer's lie together
            self.whole_pages = empty(pages, self.layout.page_bytes // 4, dtype=torch.float32)
            self.pool = split_pages(self.whole_pages.view(torch.float16), self._kv_shapes)
        else:
            self.pool = [empty(pages, *shape) for shape in self._kv_shapes]

    def select(self, bucket: Bucket) -> None:
        """Make the launches that follow fit `bucket`."""
        self._bucket = bucket
        self._step = Inputs(*(self.inputs[place] for place in layout(bucket.rows)))

    def pack(self, name: str, weight: Tensor, norm: Norm | None) -> Tensor:
        self.matrices.append(weight.to(self.device, torch.float16, copy=True).contiguous())
        return self.matrices[-1]

    def embed(self, role: str, tokens: Tensor, scale: float, positions: Tensor | None) -> Rows:
        step, x = self._step, self._buffer(role, tokens.shape[1])
        which = step.row_count, step.tokens, step.positions, self.results
        self._each_row(rows.embed, x, *which, tokens, positions, scale)
        return Rows(x, step.row_count)

    def linear(self, x: Rows, layer: Linear[Tensor], residual: Rows | None = None) -> Rows:
        source, unit, room = x.values, x.unit, len(x.values)
        if source.dtype != torch.float16:
            source = self._buffer("normed", source.shape[1], dtype=torch.float16)[:room]
            if layer.norm:
                self._each_row(
                    rows.normalize, source, x.values, x.real, *layer.norm, layer.keeps_norm
                )
            else:
                unit = LARGE_UNIT
                self._each_row(rows.rescale, source, x.values, x.real, None, 1 / unit)
        target_unit = LARGE_UNIT if layer.activation and layer.activation.large_activations else 1
        gated = layer.activation is not None and layer.activation.gated
        outputs, inputs = len(layer.matrix) // (2 if gated else 1), layer.matrix.shape[1]
        if residual:
            target = residual.values
        elif layer.activation:
            target = self._buffer("hidden", outputs, dtype=torch.float16)
        elif layer.head:
            padded = cdiv(outputs, self._sampler_tile) * self._sampler_tile
            target = self._buffer("logits", padded, drawn=True)[:, :outputs]
        else:
            target = self._buffer("product", outputs)

        height = min(self._bucket.rows, room)
        tiling = self._tuning.tiling(height, outputs, inputs, gated)
        ahead = self._tuning.prefetch_bytes // (2 * tiling.output_tile * (1 + gated))
        self._gpu.run(
            products.multiply,
            (cdiv(height, tiling.row_tile), cdiv(outputs, tiling.output_tile)),
            *(target, source, x.real, layer.matrix, layer.bias, inputs, outputs, target.stride(0)),
            activation=layer.activation and layer.activation.activation,
            gated=gated,
            add=residual is not None,
            cap=layer.cap,
            source_unit=unit,
            target_unit=target_unit,
            prefetch_tile=min(ahead, next_power_of_2(inputs)) if height <= FEW_ROWS else 0,
            maxnreg=255 if tiling.num_warps <= 2 else None,  # lets ptxas start its loads early
            **tiling._asdict(),
        )
        return Rows(target[:room], x.real, target_unit)

    def attend(self, qkv: Rows, layer: Attention, residual: Rows | None = None) -> Rows:
        spec, step, bucket, run = layer.spec, self._step, self._bucket, self._gpu.run
        heads, size, pool = spec.heads, spec.head_size, self.pool[layer.layer]
        shape = {"heads": heads, "size": size, "size_tile": _tile(size)}
        paging = step.positions, step.block_tables, step.pages

        queries = self._buffer("queries", heads * size, dtype=torch.float16)
        query_norm, key_norm = layer.query_norm or NO_NORM, layer.key_norm or NO_NORM
        run(
            attention.store,
            (bucket.rows,),
            *(queries, pool, qkv.values, qkv.real, *paging),
            *(step.rope_rows, *self._angles[spec.rope]),
            *(*query_norm[:2], *key_norm[:2], *query_norm[2:], spec.value_norm),
            rope_width=spec.rope.width if spec.rope else 0,
            rope_gain=spec.rope and spec.rope.gain,
            query_growth=spec.rope.query_growth if spec.rope else 0,
            original_context=spec.rope and spec.rope.original_context,
            key_heads=spec.stored_heads,
            page_stride=pool.stride(0),
            head_tile=next_power_of_2(heads),
            num_warps=8,
            **shape,
        )

        mixed = self._buffer("mixed", heads * size, dtype=torch.float16)
        target = residual.values if residual else mixed
        parts = self._buffer("parts", heads, self._splits, size)
        outputs = target, parts, self._buffer("part weights", heads, self._splits)
        shape |= {"add": residual is not None, "splits": self._splits, "causal": spec.causal}
        kinds = [(step.small_block_count, step.small_blocks, self.block_rows[0])]
        if bucket.rows >= FEWEST_FOR_LARGE_BLOCKS:
            kinds.append((step.large_block_count, step.large_blocks, self.block_rows[1]))
        splits = self._splits if bucket.long else 1
        for count, first_rows, block_rows in kinds:
            lanes = _tile(block_rows * heads // spec.key_heads)
            run(
                attention.attend,
                (min(bucket.rows, MOST_BLOCKS_AT_ONCE), spec.key_heads, splits),
                *(*outputs, queries, pool, count, first_rows, step.stops, *paging, spec.scale),
                key_heads=spec.key_heads,
                page_stride=pool.stride(0),
                window=spec.window,
                block_rows=block_rows,
                query_tile=lanes,
                key_tile=max(16, min(64, 8192 // _tile(size))),  # by its shared memory
                num_warps=max(4, lanes // 16),
                num_stages=5,  # keys are found through the block table, so this buffers two tiles
                **shape,
            )
        if bucket.long:
            grid, places = (bucket.rows, heads), (qkv.real, step.positions, step.stops)
            run(attention.merge, grid, *outputs, *places, num_warps=1, **shape)
        return Rows(target, qkv.real)

    def convolve(self, x: Rows, layer: Convolution) -> Rows:
        (taps, channels), cells = layer.filters.shape, self.layout.layers[layer.layer]
        y = self._buffer("convolved", channels, dtype=torch.half if layer.gated else torch.float)
        run = partial(
            self._with_state,
            x=x,
            first_cell=cells.first,
            parts=cells.groups,
            stride=x.values.stride(0),
            channels=channels,
            gated=layer.gated,
            ring=cells.ring,
            group=cells.group,
            tile=next_power_of_2(cells.group),
        )
        run(recurrence.convolve, y, layer.filters, layer.bias, taps=taps)
        run(recurrence.remember)
        return Rows(y, x.real)

    def recur(self, x: Rows, qkv: Rows, layer: DeltaRule) -> Rows:
        spec, y = layer.spec, self._buffer("mixed", layer.spec.width, dtype=torch.float16)
        self._with_state(
            recurrence.recur,
            *(y, qkv.values, layer.rates, layer.step_bias, layer.gain),
            x=x,
            first_cell=self.layout.layers[layer.layer].first_strip,
            parts=spec.heads,
            epsilon=spec.epsilon,
            heads=spec.heads,
            key_heads=spec.key_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
            key_tile=_tile(spec.key_size),
            value_tile=_tile(spec.value_size),
            num_warps=8,
        )
        return Rows(y, x.real)

    def add_normed(self, x: Rows, norm: Norm, residual: Rows, scale: Tensor | None = None) -> Rows:
        self._each_row(rows.add_normed, residual.values, x.values, x.real, scale, *norm)
        return residual

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        self._each_row(rows.normalize, x.values, x.values, x.real, *norm, False)
        return x

    def gate(self, x: Rows, factors: Rows) -> Rows:
        self._each_row(rows.rescale, x.values, x.values, x.real, factors.values, 1.0)
        return x

    def keep_drawn(self, x: Rows) -> Rows:
        step, role = self._step, f"drawn from {x.values.data_ptr()}"
        kept = self._buffer(role, x.values.shape[1], dtype=x.values.dtype, drawn=True)
        self._each_row(rows.keep_drawn, kept, x.values, step.draw_count, step.drawn_rows)
        return Rows(kept, step.draw_count)

    def draw(self, logits: Rows) -> None:
        """Fill in `results`."""
        tile, padded = self._sampler_tile, logits.values.stride(0)
        slices, groups = padded // tile, padded // sampler.GROUP.value
        buffer, height = partial(self._buffer, drawn=True), min(self._bucket.rows, self._most_draws)
        surveyed = (
            buffer("scores", padded),
            buffer("peaks", 2, groups),
            buffer("log sums", slices),
            buffer("races", slices, sampler.RACE_WORDS.value),
            logits.values,
            logits.real,
            self.draws[HEAD_WORDS:],
        )
        self._gpu.run(
            sampler.survey,
            (height, slices),
            *(*surveyed, self.draws[:HEAD_WORDS].view(torch.int64), self._spec.vocab_size),
            slices=slices,
            tile=tile,
            num_warps=8,
        )
        self._gpu.run(
            sampler.pick,
            (height,),
            *(self.results, buffer("shortlists", 2, groups, dtype=torch.int32), *surveyed),
            slices=slices,
            slice_tile=next_power_of_2(slices),
            tile=tile,
            num_warps=16,
        )

    def _rows_in(self, lanes: int) -> int:
        """A lane is a query head of a row. Sums must fit in registers, so large heads get fewer."""
        fitting = (
            max(16, lanes * 128 // max(128, _tile(each.head_size))) * each.key_heads // each.heads
            for each in self._spec.attentions
        )
        return max(1, min(fitting, default=1))

    def _angles_of(self, rope: RopeSpec | None) -> tuple[Tensor | None, Tensor | None]:
        """The `rotations` and `frequencies` of `attention.store`."""
        if rope is None:
            return None, None
        length = self._spec.context + self._spec.rope_switch
        if 4 * length * rope.width > LARGEST_ROPE_TABLE and not rope.long_divisors:
            return None, rotary_frequencies(rope, torch.device("cpu")).to(self.device)
        return rotations(torch.arange(length), rope).to(self.device), None

    def _with_state(
        self, kernel: object, *first: object, x: Rows, parts: int, **named: object
    ) -> None:
        """Launch a kernel of `recurrence` for each row and each of the layer's `parts`."""
        step, own, pool = self._step, self.layout, self.whole_pages
        self._gpu.run(
            kernel,
            (self._bucket.rows, parts),
            *(*first, x.values, x.real, pool, step.positions, step.block_tables, step.pages),
            cells=(own.pages, own.cells_per_page, pool.stride(0), own.cell),
            **named,
        )

    def _each_row(self, kernel: object, target: Tensor, *arguments: object) -> None:
        grid, width = (min(self._bucket.rows, len(target)),), target.shape[1]
        self._gpu.run(kernel, grid, target, *arguments, width=width, tile=next_power_of_2(width))

    def _buffer(
        self, role: str, *row: int, dtype: torch.dtype = torch.float32, drawn: bool = False
    ) -> Tensor:
        """With room for a step's rows, or only for the `drawn` ones."""
        key = role, row, dtype
        if key not in self._buffers:
            shape = self._most_draws if drawn else self._most_rows, *row
            self._buffers[key] = torch.empty(shape, dtype=dtype, device=self.device)
        return self._buffers[key]


def _tile(size: int) -> int:
    return max(16, next_power_of_2(size))
