"""Packs a float matrix for the kernels, at 16 or 8 bits, with no calibration data."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from inkstream.backends.cpu import groups
from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.compiler import entry_point
from inkstream.backends.cpu.groups import (
    FINE_INPUTS,
    WEIGHTS,
    groups_in,
    place_groups,
    quantize_groups,
)
from inkstream.backends.cpu.memory import floats, int16s, int32s
from inkstream.backends.cpu.panels import PLANES, TILE, panel_of, place_in_panel, plane_size
from inkstream.backends.cpu.quantize import LARGEST_NORM, LARGEST_WEIGHT, quantize, surplus_of
from inkstream.backends.cpu.records import MATRIX, Records
from inkstream.backends.cpu.vectors import LANES, padded
from inkstream.backends.decoder import Norm

BATCH_ROWS = 256  # converted to float32 at a time
LARGEST_BOOST = 16
"""Large inputs are damped and their weights boosted, or they would set a whole row's scale.

More than this would blur the other columns of token vectors, which are read from a tied head.
"""


class Matrix(NamedTuple):
    """A `MATRIX` record."""

    outputs: int
    inputs: int
    columns: int
    row_size: int
    weights: int
    scales: int
    damping: int
    surpluses: int = 0
    multipliers: int = 0
    fine_inputs: int = 0


def row_size(inputs: int, precision: int) -> int:
    """How many int16 a quantized row takes."""
    return padded(inputs) if precision == 16 else groups.row_size(inputs)


def work_size(inputs: int) -> int:
    """How many floats a thread needs to norm and quantize a row."""
    return 3 * int(padded(inputs)) + 6 * LANES


def pack(weight: Tensor, norm: Norm | None, precision: int, arena: Arena) -> Matrix:
    outputs, inputs = weight.shape
    sizes = _input_sizes(inputs, norm)
    boosts = sizes.clamp(1, LARGEST_BOOST)
    columns = padded(inputs) if precision == 16 else FINE_INPUTS + groups_in(inputs) * PLANES
    matrix = Matrix(
        outputs,
        inputs,
        columns,
        row_size(inputs, precision),
        weights=arena.reserve(2 * PLANES * plane_size(outputs, columns)),
        scales=arena.reserve(4 * padded(outputs)),
        damping=arena.keep(1 / boosts),
    )
    if precision == 16:
        matrix = matrix._replace(surpluses=arena.reserve(4 * padded(outputs)))
    else:
        largest = pad(sizes, (0, padded(inputs) - inputs)).argsort(descending=True, stable=True)
        matrix = matrix._replace(
            multipliers=arena.reserve(padded(outputs) * groups_in(inputs)),
            fine_inputs=arena.keep(largest[:FINE_INPUTS].int()),
        )
    record = np.array([matrix], MATRIX)
    batch = torch.zeros(BATCH_ROWS + LANES, inputs)  # kernels read a vector past a row's end
    row, work = (
        torch.empty(TILE * matrix.row_size, dtype=torch.int16),
        torch.empty(work_size(inputs)),
    )
    for first in range(0, outputs, BATCH_ROWS):
        count = min(BATCH_ROWS, outputs - first)
        torch.mul(weight[first : first + count], boosts, out=batch[:count])
        pack_rows(record, first, count, batch.data_ptr(), row.data_ptr(), work.data_ptr())
    return matrix


def _input_sizes(inputs: int, norm: Norm | None) -> Tensor:
    """A guess, in which 1 is typical. After GPT-2's last norm, a few inputs dwarf the rest."""
    if norm is None:
        return torch.ones(inputs)
    sizes = norm.weight.abs() if norm.bias is None else norm.weight.hypot(norm.bias)
    return (sizes / sizes.median()).nan_to_num(1, 1)


@entry_point
def pack_rows(
    matrices: Records, first: int, count: int, source: int, quantized: int, work: int
) -> None:
    """Pack float32 rows as outputs `first` onwards, each by way of the row at `quantized`."""
    matrix, row = matrices[0], int16s(quantized)
    plane, scales = plane_size(matrix.outputs, matrix.columns), floats(matrix.scales)
    for output in range(first, first + count):
        values = floats(source) + (output - first) * matrix.inputs
        panel = panel_of(int16s(matrix.weights), matrix.columns, output)
        if matrix.multipliers:
            scales[output] = quantize_groups(matrix, values, WEIGHTS, row, floats(work))
            place_groups(matrix, row, panel, plane, output)
        else:
            scales[output] = quantize(values, matrix.inputs, row, LARGEST_NORM, LARGEST_WEIGHT)
            int32s(matrix.surpluses)[output] = surplus_of(row, matrix.columns)
            place_in_panel(row, matrix.columns, panel, plane, output)
