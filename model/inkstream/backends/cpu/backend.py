"""The CPU back end as the engine sees it: writes a step for the kernels, and reads their draws."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.formats.layout import TILE
from inkstream.backends.cpu.image import DRAFT, EXACT, Image, relocated
from inkstream.backends.cpu.kernels import attention, matmul, recurrence, rowwise, sampler
from inkstream.backends.cpu.kernels.kv_cache import layer_offsets
from inkstream.backends.cpu.records import BLOCK, BLOCK_ROWS, DRAW, STATE, Kind, Records
from inkstream.backends.cpu.runtime.rope_tables import RopeTables
from inkstream.backends.cpu.runtime.threads import Team
from inkstream.backends.cpu.speculation import REDRAW, CpuSpeculation
from inkstream.backends.interface import Capacity, Span, Step, pages_for
from inkstream.backends.packed_draws import RESULT_WORDS, pack_draws, unpack_results
from inkstream.backends.pooling import Floats, output_rows, pool
from inkstream.backends.state import StateLayout
from inkstream.sampling.draw import Drawn
from inkstream.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor


class CpuBackend:
    name = "numba"
    device = "cpu"
    asynchronous = False

    def __init__(
        self, spec: ModelSpec, image: Image, capacity: Capacity, speculate: bool = False
    ) -> None:
        self.context, self.vocab_size = spec.context, spec.vocab_size
        self._pooling = spec.pooling
        max_rows = capacity.max_rows
        self._arena = arena = Arena()
        layout = StateLayout(spec, layer_offsets(spec)[-1])
        page_bytes = layout.page_bytes
        self.capacity = capacity = replace(capacity, state_pages=layout.pages)
        self.pages = capacity.pages(spec.context, page_bytes)

        self._constants = image.constants
        self._rope_tables = RopeTables(image.ropes, spec.context + spec.rope_switch, arena)
        self._rope_tables.fill(1)
        moves = {
            **{old: content.ctypes.data for old, content in image.constants.items()},
            **{old: arena.reserve_lazily(max_rows * size) for old, size in image.buffers.items()},
            **self._rope_tables.addresses,
        }
        # The threads know one table of instructions, and a step runs one part of it.
        programs = {**image.programs, REDRAW: image.programs[EXACT][-1:]}
        table = np.concatenate([relocated(each, moves) for each in programs.values()])
        bounds = pairwise(accumulate(map(len, programs.values()), initial=0))
        self._bounds = dict(zip(programs, bounds, strict=True))
        programs = {name: table[first:end] for name, (first, end) in self._bounds.items()}
        self._program, matrices = programs[EXACT], _matrices_of(table)
        self.precision = int(_matrices_of(self._program)["bits"].min())
        self.speculation = None
        if speculate:
            self.speculation = CpuSpeculation(self.precision, programs, self._run)

        self._tokens = np.zeros(max_rows, np.int32)
        most_pages = layout.pages + pages_for(spec.context)
        self._block_tables = np.zeros(capacity.max_batch * most_pages, np.int32)
        kv = arena.reserve_lazily(self.pages * page_bytes)
        self._pool = arena.floats(kv, self.pages * page_bytes // 4).reshape(self.pages, -1)
        self._blocks = np.zeros(max_rows, BLOCK)
        self._draws = np.zeros(max_rows, DRAW)
        self._results = np.zeros((max_rows, RESULT_WORDS), np.int32)
        scratch_bytes = max(
            *map(rowwise.scratch_bytes, matrices),
            matmul.scratch_bytes(max_rows),
            *map(attention.scratch_bytes, table[table["kind"] == Kind.ATTEND]),
            recurrence.SCRATCH_BYTES,
            sampler.scratch_bytes(spec.vocab_size),
        )
        self._states = np.zeros(1, STATE)
        self._state = self._states[0]
        for name, value in {
            "page_bytes": page_bytes,
            "threads": capacity.threads,
            "tokens": self._tokens.ctypes.data,
            "block_tables": self._block_tables.ctypes.data,
            "results": self._results.ctypes.data,
            "kv": kv,
            "partials": arena.reserve_lazily(attention.PARTIAL_BYTES),
            "state_pages": layout.pages,
            "cells_per_page": layout.cells_per_page,
            "cell": layout.cell,
            "quantized": arena.reserve(2 * (max_rows + TILE) * int(matrices["row_size"].max())),
            "quantized_scales": arena.reserve(4 * max_rows),
            "corrections": arena.reserve(4 * max_rows),
            "scratch": arena.reserve(capacity.threads * scratch_bytes),
            "scratch_bytes": scratch_bytes,
        }.items():
            self._state[name] = value

        self._team = Team(capacity.threads, table, self._states, self._blocks, self._draws)

    def launch(self, step: Step) -> Callable[[], list[Drawn]]:
        for source, target in step.copies:
            self._pool[target] = self._pool[source]
        words = self._run(EXACT, step)
        if self._pooling:
            drawn = pool(self._pooling, step, self._output(output_rows(self._pooling, step)))
        else:
            drawn = unpack_results(step, words)
        return lambda: drawn

    def logits(self) -> "Tensor":
        import torch

        return torch.tensor(self._output(int(self._state["draw_count"])))

    def close(self) -> None:
        """Gives all its memory back, whoever still holds this object."""
        self._team.close()
        del self._arena, self._constants, self._pool, self._rope_tables

    def _output(self, rows: int) -> Floats:
        """A view of the rows that the pass has ended with."""
        last = self._program[-1]
        values = self._arena.floats(last["source"], rows * last["source_stride"])
        return values.reshape(rows, last["source_stride"])[:, : last["inputs"]]

    def _run(self, program: str, step: Step) -> NDArray[np.int32]:
        self._state["first"], self._state["end"] = self._bounds[program]
        self._state["drafting"] = program == DRAFT
        self._write_spans(step.spans)
        records, extras = pack_draws(step)
        count = self._state["draw_count"] = len(step.draws)
        self._draws.view(np.uint8)[: len(records)] = np.frombuffer(records, np.uint8)
        if extras:
            self._state["extras"] = np.frombuffer(extras, np.uint8).ctypes.data
        self._team.run_step()
        return self._results[:count]

    def _write_spans(self, spans: list[Span]) -> None:
        tokens: list[int] = []
        pages: list[int] = []
        blocks = []
        for span in spans:
            pages += span.state
            end = span.start + len(span.tokens)
            if span.rope_offset + end > self._rope_tables.filled:
                self._rope_tables.fill(span.rope_offset + end)
            shared = len(pages), end, span.rope_offset
            for offset in range(0, len(span.tokens), BLOCK_ROWS):
                count = min(BLOCK_ROWS, len(span.tokens) - offset)
                blocks.append((len(tokens) + offset, count, span.start + offset, *shared))
            tokens += span.tokens
            pages += span.pages
        self._tokens[: len(tokens)] = tokens
        self._block_tables[: len(pages)] = pages
        self._blocks[: len(blocks)] = blocks
        self._state["rows"], self._state["block_count"] = len(tokens), len(blocks)


def _matrices_of(program: Records) -> Records:
    return program["matrix"][program["kind"] == Kind.MULTIPLY]
