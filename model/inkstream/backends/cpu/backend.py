"""The CPU back end as the engine sees it: writes a step for the kernels, and reads their draws."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from inkstream.backends.cpu import attention, sampler
from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.leaves import leaf_bytes
from inkstream.backends.cpu.packing import stored_columns
from inkstream.backends.cpu.recorder import Recorder
from inkstream.backends.cpu.records import BLOCK, BLOCK_ROWS, DRAW, DRAWN, STATE, Activation
from inkstream.backends.cpu.tasks import COUNTER_BYTES
from inkstream.backends.cpu.team import Team
from inkstream.backends.cpu.vectors import LANES
from inkstream.backends.decoder import Decoder
from inkstream.backends.interface import Capacity, Span, Step, pages_for
from inkstream.config import GptConfig
from inkstream.sampling.draw import ADJUSTMENT, Draw, Drawn


class CpuBackend:
    name = "numba"
    device = "cpu"
    asynchronous = False

    def __init__(
        self, config: GptConfig, weights: Mapping[str, Tensor], capacity: Capacity, precision: int
    ) -> None:
        self.precision = precision
        self.config = config
        self.capacity = capacity
        page_bytes = config.layers * config.key_heads * leaf_bytes(config.head_size)
        self.pages = capacity.pages(config, page_bytes)

        rows = capacity.max_rows
        self._arena = arena = Arena()
        recorder = Recorder(config, precision, rows, arena)
        self._logits = Decoder(recorder, config, weights).forward()
        self._program = recorder.program(self._logits)

        self._tokens = np.zeros(rows, np.int32)
        self._drawn_rows = np.zeros(rows, np.int32)
        self._page_tables = np.zeros(capacity.max_batch * pages_for(config.max_positions), np.int32)
        self._masks = np.zeros((rows, -(-config.vocab_size // 32)), np.uint32)
        self._blocks = np.zeros(rows, BLOCK)
        self._draws = np.zeros(rows, DRAW)
        self._drawn = np.zeros(rows, DRAWN)
        widest = stored_columns(
            max(config.dimension, config.query_width, config.mlp_width), precision
        )
        scratch_bytes = max(
            2 * LANES * widest,  # a panel
            attention.scratch_bytes(config.head_size, config.max_positions),
            sampler.scratch_bytes(config.vocab_size),
        )
        self._states = np.zeros(1, STATE)
        self._state = self._states[0]
        for name, value in {
            "layers": config.layers,
            "heads": config.heads,
            "key_heads": config.key_heads,
            "head_size": config.head_size,
            "centered": config.norm == "layer",
            "epsilon": config.norm_epsilon,
            "activation": _activation(config),
            "gated": config.gated_mlp,
            "threads": capacity.threads,
            "tokens": self._tokens.ctypes.data,
            "pages": self._page_tables.ctypes.data,
            "drawn_rows": self._drawn_rows.ctypes.data,
            "masks": self._masks.ctypes.data,
            "mask_words": self._masks.shape[1],
            "counters": arena.reserve(COUNTER_BYTES),
            "kv": arena.reserve_lazily(self.pages * page_bytes),
            "quantized": arena.reserve(2 * (rows + 1) * widest),
            "quantized_scales": arena.reserve(4 * rows),
            "scratch": arena.reserve(capacity.threads * scratch_bytes),
            "scratch_bytes": scratch_bytes,
        }.items():
            self._state[name] = value

        records = self._program, self._states, self._blocks, self._draws, self._drawn
        self._team = Team(capacity.threads, *records)

    def launch(self, step: Step) -> Callable[[], list[Drawn]]:
        self._write_spans(step.spans)
        self._write_draws(step.drawn_rows, step.draws)
        self._team.run_step()
        drawn = self._read_draws(step.draws)
        return lambda: drawn

    def logits(self) -> Tensor:
        logits, count = self._logits, int(self._state["draw_count"])
        rows = self._arena.floats(logits.address, count * logits.stride)
        return rows.view(count, logits.stride)[:, : logits.width].clone()

    def close(self) -> None:
        self._team.close()

    def _write_spans(self, spans: list[Span]) -> None:
        tokens: list[int] = []
        pages: list[int] = []
        blocks = []
        for span in spans:
            for offset in range(0, len(span.tokens), BLOCK_ROWS):
                rows = min(BLOCK_ROWS, len(span.tokens) - offset)
                blocks.append((len(tokens) + offset, rows, span.start + offset, len(pages)))
            tokens += span.tokens
            pages += span.pages
        self._tokens[: len(tokens)] = tokens
        self._page_tables[: len(pages)] = pages
        self._blocks[: len(blocks)] = blocks
        self._state["rows"], self._state["block_count"] = len(tokens), len(blocks)

    def _write_draws(self, rows: list[int], draws: list[Draw]) -> None:
        records, tables, adjusted = [], [], 0
        for index, draw in enumerate(draws):
            first_adjustment = adjusted
            if draw.adjustments is not None:
                tables.append(draw.adjustments)
                adjusted += len(draw.adjustments)
            if draw.mask is not None:
                self._masks[index, : len(draw.mask)] = draw.mask
            records.append(
                (
                    draw.vocabulary,
                    draw.top_k,
                    *divmod(draw.key, 2**32),
                    -1 if draw.logprobs is None else min(draw.logprobs, draw.vocabulary),
                    -1 if draw.forced is None else draw.forced,
                    first_adjustment,
                    adjusted - first_adjustment,
                    draw.mask is not None,
                    draw.temperature,
                    draw.top_p,
                    draw.min_p,
                )
            )
        self._draws[: len(draws)] = records
        self._drawn_rows[: len(rows)] = rows
        self._state["draw_count"] = len(draws)
        if tables:
            self._adjustments = np.frombuffer(b"".join(map(bytes, tables)), ADJUSTMENT)
            self._state["adjustments"] = self._adjustments.ctypes.data

    def _read_draws(self, draws: list[Draw]) -> list[Drawn]:
        results = []
        for index, token in enumerate(self._drawn["token"][: len(draws)].tolist()):
            if draws[index].logprobs is None:
                results.append(Drawn(token))
                continue
            _, logprob, ids, logprobs = self._drawn[index].item()
            count = self._draws[index]["logprobs"]
            alternatives = zip(ids[:count].tolist(), logprobs[:count].tolist(), strict=True)
            results.append(Drawn(token, logprob, list(alternatives)))
        return results


def _activation(config: GptConfig) -> Activation:
    if config.activation == "gelu":
        return Activation.TANH_GELU if config.tanh_gelu else Activation.EXACT_GELU
    return Activation[config.activation.upper()]
