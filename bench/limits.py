"""What this machine's memory and integer units can do, beside what a step gets out of them.

python bench/limits.py [MODEL]
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import numba
import numpy as np
import typer

from inkstream.backends.choice import create_backend
from inkstream.backends.cpu.formats.int16 import sum_tile_line
from inkstream.backends.cpu.formats.layout import LINE, PLANES, TILE
from inkstream.backends.cpu.formats.loops import empty_tile
from inkstream.backends.cpu.simd.pointers import CACHE_LINE, int16s, int32s
from inkstream.backends.cpu.simd.vectors import LANES, load, splat, store
from inkstream.backends.interface import Span, Step
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.sampling.draw import Draw
from inkstream.settings import DEFAULT_MODEL

READ_BYTES = 256 * 2**20
TILES = 1_000_000
ROUNDS = 25


def read_streams(start: int, size: int) -> None:
    total, stream = splat(0), size // PLANES - 9 * CACHE_LINE
    for offset in range(0, stream, CACHE_LINE):
        for index in range(PLANES):
            total += load(int32s(start + index * stream + offset))
    store(int32s(start), total)


def multiply_cached(start: int, size: int) -> None:
    sums = empty_tile()
    for tile in range(TILES):
        lines = int16s(start) + tile % 16 * PLANES * LINE
        sums = sum_tile_line(sums, lines, lines, LINE)
    store(int32s(start), sums[0] + sums[1] + sums[2] + sums[3])


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main(model: str = typer.Argument(DEFAULT_MODEL)) -> None:
    checkpoint = read_checkpoint(model)
    spec, weights = checkpoint.spec, checkpoint.weights
    backend = create_backend(spec, weights, device="cpu")
    threads, draw = backend.capacity.threads, Draw(spec.vocab_size, 0.8, 40)
    matrices = [name for name in weights if name.startswith("blocks") and weights[name].dim() == 2]
    parameters = sum(weights[name].numel() for name in matrices)
    parameters += spec.vocab_size * spec.dimension
    memory = np.random.default_rng(0).integers(256, size=READ_BYTES, dtype=np.uint8)
    share = READ_BYTES // threads
    starts = [memory.ctypes.data + thread * share for thread in range(threads)]

    def step(rows: int) -> Callable[[], object]:
        size = 1 + backend.capacity.state_pages
        held = [list(range(row * size, (row + 1) * size)) for row in range(rows)]
        spans = [Span([row], 0, own[:1], own[1:]) for row, own in enumerate(held)]
        return lambda: backend.launch(Step(spans, list(range(rows)), [draw] * rows))()

    def on_every_thread(function: Callable[[int, int], None]) -> Callable[[], object]:
        compiled = numba.njit(nogil=True)(function)
        return lambda: list(pool.map(compiled, starts, [share] * threads))

    work = {
        "memory, GB/s": (on_every_thread(read_streams), READ_BYTES),
        "a step of 1 row, GB/s": (step(1), 2 * parameters),
        "integer units, G multiply-adds/s": (
            on_every_thread(multiply_cached),
            threads * TILES * TILE * LANES * LANES,
        ),
        "a step of 32 rows, G multiply-adds/s": (step(32), 32 * parameters),
    }
    with closing(backend), ThreadPoolExecutor(threads) as pool:
        # In turn, because a shared host's speed drifts.
        rounds = [[seconds(run) for run, _ in work.values()] for _ in range(ROUNDS)]
    for (name, (_, amount)), times in zip(work.items(), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {amount / median(times) / 1e9:.0f}")


if __name__ == "__main__":
    typer.run(main)
