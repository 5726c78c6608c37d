"""Packs a float matrix for the kernels, at 16 or 8 bits, with no calibration data."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from inkstream.backends.cpu.formats import groups
from inkstream.backends.cpu.formats.groups import FINE_INPUTS
from inkstream.backends.cpu.formats.operands import place_weights, quantize_operand, row_size
from inkstream.backends.cpu.formats.panels import PLANES, TILE, plane_size
from inkstream.backends.cpu.formats.quantize import WEIGHTS
from inkstream.backends.cpu.records import MATRIX, Records
from inkstream.backends.cpu.runtime.arena import Arena
from inkstream.backends.cpu.simd.compiler import entry_point
from inkstream.backends.cpu.simd.pointers import floats, int16s, int32s
from inkstream.backends.cpu.simd.vectors import LANES, padded
from inkstream.backends.decoder import Norm

BATCH_ROWS = 256  # converted to float32 at a time
STRONGEST_DAMPING = 1 / 16  # more would blur the rest of a tied head's token vectors


class Matrix(NamedTuple):
    """A `MATRIX` record."""

    precision: int
    outputs: int
    inputs: int
    columns: int
    plane: int
    row_size: int
    weights: int
    scales: int
    surpluses: int
    damping: int
    multipliers: int
    fine_inputs: int


def pack(weight: Tensor, norm: Norm | None, precision: int, arena: Arena) -> Matrix:
    outputs, inputs = weight.shape
    largest_inputs, damping = _outliers(inputs, norm)
    grouped = precision == 8
    columns = groups.columns_for(inputs) if grouped else padded(inputs)
    plane = plane_size(outputs, columns)
    matrix = Matrix(
        precision,
        outputs,
        inputs,
        columns,
        plane,
        row_size(inputs, precision),
        weights=arena.reserve(2 * PLANES * plane),
        scales=arena.reserve(4 * padded(outputs)),
        surpluses=arena.reserve(4 * padded(outputs)),
        damping=arena.keep(damping),
        multipliers=arena.reserve(padded(outputs) * groups.groups_in(inputs)) if grouped else 0,
        fine_inputs=arena.keep(largest_inputs) if grouped else 0,
    )
    record, undamping = np.array([matrix], MATRIX), 1 / damping
    batch = damping.new_zeros(BATCH_ROWS + LANES, inputs)  # kernels read a vector past a row's end
    row = torch.empty(TILE * matrix.row_size, dtype=torch.int16)
    work = batch.new_empty(groups.work_size(inputs))
    for first in range(0, outputs, BATCH_ROWS):
        count = min(BATCH_ROWS, outputs - first)
        torch.mul(weight[first : first + count], undamping, out=batch[:count])
        pack_rows(record, first, count, batch.data_ptr(), row.data_ptr(), work.data_ptr())
    return matrix


def _outliers(inputs: int, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """The inputs that the norm makes largest, and factors that bring them down to the rest.

    After GPT-2's last norm, a few inputs dwarf the others, and would set a whole row's scale.
    Weights are divided by the same factors, so the products stay as they were.
    """
    sizes = torch.ones(inputs, dtype=torch.float32)
    if norm:
        sizes = norm.weight.abs() if norm.bias is None else norm.weight.hypot(norm.bias)
    ranked = pad(sizes, (0, padded(inputs) - inputs)).sort(descending=True, stable=True)
    largest_of_rest = ranked.values[min(FINE_INPUTS, inputs - 1)]
    damping = (largest_of_rest / sizes).nan_to_num(1).clamp(STRONGEST_DAMPING, 1)
    return ranked.indices[:FINE_INPUTS].int(), damping


@entry_point
def pack_rows(
    matrices: Records, first: int, count: int, source: int, quantized: int, work: int
) -> None:
    """Pack float32 rows as outputs `first` onwards, each by way of the row at `quantized`."""
    matrix, row = matrices[0], int16s(quantized)
    for output in range(first, first + count):
        values = floats(source) + (output - first) * matrix.inputs
        scale, surplus = quantize_operand(matrix, values, WEIGHTS, row, floats(work))
        floats(matrix.scales)[output], int32s(matrix.surpluses)[output] = scale, surplus
        place_weights(matrix, output, row)
