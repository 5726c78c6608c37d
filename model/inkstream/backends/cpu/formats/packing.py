"""Packs a float matrix for the kernels, at 16 or 8 bits, with no calibration data."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.formats.layout import PLANES, TILE, plane_size
from inkstream.backends.cpu.formats.quantize import Side
from inkstream.backends.cpu.formats.registry import FORMATS, pack_row, quantize_row
from inkstream.backends.cpu.records import MATRIX, OUTLIERS, Record, Records, new_record
from inkstream.backends.cpu.simd.compiler import entry_point
from inkstream.backends.cpu.simd.pointers import floats, int16s, int32s
from inkstream.backends.cpu.simd.vectors import LANES, padded
from inkstream.backends.decoder import Norm

BATCH_ROWS = 256  # converted to float32 at a time
STRONGEST_SMOOTHING = 1 / 16  # more would blur the rest of a tied head's token vectors


def new_matrix(
    bits: int,
    outputs: int,
    outliers: NDArray[np.int32],
    smoothing: NDArray[np.float32],
    arena: Arena,
) -> Record:
    """A `MATRIX` whose weights are still to be packed."""
    inputs = len(smoothing)
    sizes = FORMATS[bits].sizes(inputs)
    matrix = new_record(MATRIX, bits=bits, outputs=outputs, inputs=inputs, **sizes)
    matrix.plane = plane_size(outputs, matrix.columns)
    matrix.weights = arena.reserve(2 * PLANES * matrix.plane)
    matrix.extras = arena.reserve(padded(outputs) * matrix.extra_bytes)
    matrix.scales = arena.reserve(4 * padded(outputs))
    matrix.outliers, matrix.smoothing = arena.keep(outliers), arena.keep(smoothing)
    return matrix


def pack(weight: Tensor, norm: Norm | None, bits: int, arena: Arena) -> Record:
    """A `MATRIX` for `weight` [outputs, inputs], whose inputs come from `norm`."""
    outputs, inputs = weight.shape
    outliers, smoothing = _outliers(inputs, norm)
    matrix = new_matrix(bits, outputs, outliers.numpy(), smoothing.numpy(), arena)
    matrix.corrections = arena.reserve(4 * padded(outputs))
    record, inverse = np.array([matrix], MATRIX), 1 / smoothing
    batch = smoothing.new_zeros(BATCH_ROWS + LANES, inputs)  # kernels read past a row's end
    row = torch.empty(TILE * matrix.row_size, dtype=torch.int16)
    work = batch.new_empty(matrix.work_size)
    for first in range(0, outputs, BATCH_ROWS):
        count = min(BATCH_ROWS, outputs - first)
        torch.mul(weight[first : first + count], inverse, out=batch[:count])
        pack_rows(record, first, count, batch.data_ptr(), row.data_ptr(), work.data_ptr())
    return matrix


def _outliers(inputs: int, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """Outlier smoothing: the inputs that the norm makes largest, and factors that level them.

    After GPT-2's last norm, a few inputs dwarf the others, and would set a whole row's scale.
    Weights are divided by the same factors, so the products stay as they were.
    """
    sizes = torch.ones(inputs, dtype=torch.float32)
    if norm:
        sizes = norm.weight.abs()
        if norm.bias is not None:  # torch's hypot and square root round differently on some CPUs
            sizes = torch.from_numpy(np.sqrt((sizes * sizes + norm.bias * norm.bias).numpy()))
    ranked = pad(sizes, (0, padded(inputs) - inputs)).sort(descending=True, stable=True)
    largest_of_rest = ranked.values[min(OUTLIERS, inputs - 1)]
    smoothing = (largest_of_rest / sizes).nan_to_num(1).clamp(STRONGEST_SMOOTHING, 1)
    return ranked.indices[:OUTLIERS].int(), smoothing


@entry_point
def pack_rows(
    matrices: Records, first: int, count: int, source: int, quantized: int, work: int
) -> None:
    """Pack float32 rows as outputs `first` onwards, each by way of the row at `quantized`."""
    matrix, row = matrices[0], int16s(quantized)
    for output in range(first, first + count):
        values = floats(source) + (output - first) * matrix.inputs
        scale, correction = quantize_row(matrix, values, Side.WEIGHTS, row, floats(work))
        floats(matrix.scales)[output], int32s(matrix.corrections)[output] = scale, correction
        pack_row(matrix, output, row)
