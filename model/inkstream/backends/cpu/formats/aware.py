"""Packs a float matrix in `int4`, aware of its inputs: it is given samples of them.

The samples say which inputs are outliers, how far to smooth the others, and how they are
correlated. Beside the kernels, there is only sorting, elementwise arithmetic and adding rows in
their order. So the result is the same on any number of threads, and on any processor with FMA.
"""

from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.formats.int8 import STRIPES
from inkstream.backends.cpu.formats.packing import BATCH_ROWS, new_matrix
from inkstream.backends.cpu.formats.rounding import WORK_ARRAYS, factor, round_panel, sum_moments
from inkstream.backends.cpu.records import MATRIX, OUTLIERS, Record
from inkstream.backends.cpu.simd.vectors import LANES, padded

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]
Samples = dict[int, Tensor]
"""Rows of each matrix's inputs, by its `number`."""

BLOCK_GROUPS = 48
"""Errors are fed back within this many groups. Time grows in proportion."""
DAMPING = 1.0
"""Each input counts as if it had this share of independent noise, since samples are few."""
FLOOR = 0.01
"""And this share of the typical input's, in case the samples have missed its use."""
STRONGEST_SMOOTHING = 64.0
WEIGHT_SAMPLES = 512
"""So many of a matrix's rows tell the sizes of its columns."""


def pack_aware(weight: Tensor, samples: Tensor | None, arena: Arena, threads: int) -> Record:
    """A `MATRIX` for `weight` [outputs, inputs]. `samples` [count, inputs] is None for a table."""
    outputs, inputs = weight.shape
    x = np.zeros((1, inputs), np.float32) if samples is None else _bounded(samples)
    input_sizes = _relative_sizes(x)
    weight_sizes = _relative_sizes(_bounded(weight[:: -(-outputs // WEIGHT_SAMPLES)]))
    # The error is least when a smoothed input is as large as its weights.
    smoothing = np.sqrt(weight_sizes / input_sizes)
    smoothing = smoothing.clip(1 / STRONGEST_SMOOTHING, STRONGEST_SMOOTHING)
    importance = np.pad(input_sizes * weight_sizes, (0, padded(inputs) - inputs))
    outliers = np.argsort(-importance, kind="stable")[:OUTLIERS].astype(np.int32)
    matrix = new_matrix(4, outputs, outliers, smoothing, arena)

    places, used = _columns(matrix, outliers)
    record, inverse = np.array([matrix], MATRIX), (used / smoothing[places])[:, None]

    def pack_batch(first: int) -> None:
        rows = weight[first : first + BATCH_ROWS].float().numpy()
        work = np.empty((WORK_ARRAYS, len(places), LANES), np.float32)
        for start in range(0, len(rows), LANES):
            panel, own = np.zeros_like(work[0]), rows[start : start + LANES]
            with np.errstate(all="ignore"):  # damaged weights are reported when they are used
                np.multiply(own.take(places, axis=1).T, inverse, out=panel[:, : len(own)])
            addresses = panel.ctypes.data, factors.ctypes.data
            round_panel(record, first + start, *addresses, factors.shape[1], work.ctypes.data)

    with ThreadPoolExecutor(threads) as pool:
        factors = _factors(x * smoothing, places, used, pool)
        list(pool.map(pack_batch, range(0, outputs, BATCH_ROWS)))
    return matrix


def _bounded(rows: Tensor) -> Floats:
    """Scaled so that their squares can be summed. If any number is not finite, all become 0."""
    values = rows.float().contiguous().numpy()
    peak = max(values.max(), -values.min())
    return values / peak if 0 < peak < np.inf else np.zeros_like(values)


def _relative_sizes(rows: Floats) -> Floats:
    """Each column's root mean square, over the typical column's."""
    squares = np.square(rows).sum(axis=0)
    sizes: Floats = np.sqrt(squares / _typical(squares) + FLOOR)
    return sizes


def _typical(squares: Floats) -> np.float32:
    """The median of the columns that are in use."""
    in_use = np.sort(squares[squares > 1e-24])
    return np.float32(in_use[len(in_use) // 2] if len(in_use) else 1)


def _columns(matrix: Record, outliers: Indices) -> tuple[Indices, NDArray[np.bool_]]:
    """Each column's input, and whether it has one: not padding, nor a place left by an outlier."""
    grouped = np.arange(matrix.extra_bytes * STRIPES).reshape(STRIPES, -1).T.ravel()
    grouped[np.isin(grouped, outliers)] = matrix.inputs
    places = np.concatenate([outliers, grouped])
    return places.clip(max=matrix.inputs - 1), places < matrix.inputs


def _factors(x: Floats, places: Indices, used: NDArray[np.bool_], pool: Executor) -> Floats:
    """The F of each block [blocks, size, size], as `rounding` defines it."""
    groups = (len(places) - OUTLIERS) // STRIPES
    count = -(-groups // BLOCK_GROUPS)
    width = -(-groups // count) * STRIPES
    size, typical = OUTLIERS + width, np.sqrt(_typical(np.square(x).sum(axis=0)))
    factors = np.zeros((count, size, size), np.float32)

    def fill(block: int) -> None:
        columns = np.r_[:OUTLIERS, OUTLIERS + block * width : size + block * width]
        live = used.take(columns, mode="clip") & (columns < len(used))
        own = x.take(places.take(columns, mode="clip"), axis=1) * (live / typical)
        panels = np.ascontiguousarray(own.reshape(len(x), -1, LANES).swapaxes(0, 1), np.float32)
        moments = factors[block]
        sum_moments(panels.ctypes.data, len(x), size, moments.ctypes.data)
        np.fill_diagonal(moments, moments.diagonal() * (1 + DAMPING) + FLOOR)
        factor(moments.ctypes.data, size)

    list(pool.map(fill, range(count)))
    return factors
