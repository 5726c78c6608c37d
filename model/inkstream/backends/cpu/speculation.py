"""What the CPU back end offers for speculative decoding: steps on its 4-bit copy, and redraws."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from inkstream.backends.cost import StepCost, WeightCost
from inkstream.backends.cpu.image import DRAFT, EXACT
from inkstream.backends.cpu.records import Records
from inkstream.backends.interface import MEBIBYTE, Step
from inkstream.backends.packed_draws import unpack_results
from inkstream.backends.state import StateLayout
from inkstream.sampling.draw import Draw, Drawn
from inkstream.spec import ModelSpec

REDRAW = "redraw"
"""The name of a program that only draws, from any row of the logits."""

WEIGHT_COSTS = {16: WeightCost(10, 1), 8: WeightCost(6, 0.8), 4: WeightCost(3.2, 1.05)}
"""By precision, on two cores with AVX2. The engine corrects them for the machine at hand."""

CACHED_BYTES = 32 * MEBIBYTE
"""More weights than this stream from memory, and then a few rows cost little more than one."""


def worth_speculating(spec: ModelSpec, precision: int) -> bool:
    cost = StepCost.of(spec, 0)
    streams = (cost.row + cost.draw) * precision // 8 > CACHED_BYTES
    return streams and spec.pooling is None and StateLayout(spec, 1).rewinds


class CpuSpeculation:
    """`run` takes a step through one of `programs`, and returns the words of its results."""

    def __init__(
        self,
        precision: int,
        programs: dict[str, Records],
        run: Callable[[str, Step], NDArray[np.int32]],
    ) -> None:
        self.exact = WEIGHT_COSTS[precision]
        self.copy = WEIGHT_COSTS[4] if DRAFT in programs else None
        self._run = run
        self._redraw, last = programs[REDRAW], programs[EXACT][-1]
        self._logits, self._row_bytes = int(last["source"]), 4 * int(last["source_stride"])

    def draft(self, step: Step) -> list[tuple[int, float]]:
        words = self._run(DRAFT, step)
        return list(zip(words[:, 0].tolist(), words.view(np.float32)[:, 1].tolist(), strict=True))

    def redraw(self, index: int, draw: Draw) -> Drawn:
        self._redraw["source"] = self._logits + index * self._row_bytes
        step = Step([], [0], [draw])
        return unpack_results(step, self._run(REDRAW, step))[0]
