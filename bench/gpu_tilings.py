"""Times whole steps under other tilings than the CUDA back end's own. For `gpu.py`."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from statistics import median
from typing import NamedTuple

from inkstream.backends.cuda.tuning import Tiling, Tuning
from inkstream.backends.interface import Backend, Span, Step, pages_for
from inkstream.errors import InkstreamError
from inkstream.sampling.draw import Draw

ROUNDS = 5
STEPS_IN_A_ROUND = 20


class Shape(NamedTuple):
    """Of a step: how many spans it has, and where each starts and stops."""

    spans: int
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.spans} x {self.stop - self.start} rows at {self.start}"


SOLO, CROWD, PROMPT = Shape(1, 96, 97), Shape(256, 96, 97), Shape(1, 0, 768)
CANDIDATES: list[tuple[Tuning, list[Shape]]] = [
    (Tuning(prefetch_bytes=0), [SOLO]),
    (Tuning(few_rows=(Tiling(16, 16, 256, 2, 5),)), [SOLO]),
    (Tuning(many_rows=(Tiling(64, 64, 64, 4, 4),)), [CROWD, PROMPT]),
    (Tuning(prompt_lanes=128), [PROMPT]),
    (Tuning(few_rows=(Tiling(16, 32, 128, 4, 5),)), [SOLO]),
    (Tuning(many_rows=(Tiling(128, 128, 64, 8, 3),)), [CROWD, PROMPT]),
    (Tuning(prompt_lanes=32), [PROMPT]),
    (Tuning(few_rows=(Tiling(16, 16, 128, 2, 8),)), [SOLO]),
    (Tuning(many_rows=(Tiling(64, 128, 64, 4, 4), Tiling(32, 64, 128, 4, 3))), [CROWD, PROMPT]),
    (Tuning(few_rows=(Tiling(16, 16, 512, 2, 3),)), [SOLO]),
    (Tuning(many_rows=(Tiling(128, 64, 64, 4, 4), Tiling(64, 32, 128, 4, 3))), [CROWD, PROMPT]),
    (Tuning(prefetch_bytes=256 * 1024), [SOLO]),
]
"""With the steps that each can change. The likeliest to matter come first."""


class Timing(NamedTuple):
    seconds: float
    bits: bytes


def time_step(backend: Backend, shape: Shape, text: list[int], repeats: int) -> Timing:
    """The spans continue one prefix, whose whole pages they share."""
    shared = list(range(pages_for(shape.start)))
    if shape.start:
        backend.launch(Step([Span(text[: shape.start], 0, shared)], [], []))()
    own, length = pages_for(shape.stop) - len(shared), shape.stop - shape.start
    spans = [
        Span(
            text[shape.start + index :][:length],
            shape.start,
            [*shared, *range(first := len(shared) + index * own, first + own)],
        )
        for index in range(shape.spans)
    ]
    rows = [(index + 1) * length - 1 for index in range(shape.spans)]
    step = Step(spans, rows, [Draw(backend.vocab_size, 0.8, 40)] * shape.spans)

    def run() -> float:
        began = time.perf_counter()
        queued = [backend.launch(step) for _ in range(repeats)]
        queued[-1]()
        return (time.perf_counter() - began) / repeats

    seconds = median(run() for _ in range(ROUNDS))
    return Timing(seconds, hashlib.blake2b(backend.logits().numpy().tobytes()).digest())


def describe(tuning: Tuning) -> str:
    changed = (
        f"{name} {[*map(tuple, value)] if isinstance(value, tuple) else value}"
        for name, value in tuning._asdict().items()
        if value != Tuning._field_defaults[name]
    )
    return ", ".join(changed)


def try_tilings(
    build: Callable[[Tuning], Backend], text: list[int], repeats: int = STEPS_IN_A_ROUND
) -> Iterator[str]:
    """A line for the default tuning, and then for each candidate, which must give the same bits."""

    def timings(tuning: Tuning, shapes: list[Shape]) -> dict[Shape, Timing]:
        with closing(build(tuning)) as backend:
            return {shape: time_step(backend, shape, text, repeats) for shape in shapes}

    default = timings(Tuning(), [SOLO, CROWD, PROMPT])
    yield "; ".join(f"{shape}: {own.seconds * 1e6:,.0f} us" for shape, own in default.items())
    for tuning, shapes in CANDIDATES:
        found = timings(tuning, shapes)
        if any(own.bits != default[shape].bits for shape, own in found.items()):
            raise InkstreamError(f"the logits change with {describe(tuning)}")
        gains = (f"{default[at].seconds / own.seconds:.2f}x on {at}" for at, own in found.items())
        yield f"{describe(tuning)}: {', '.join(gains)}"
