"""Packs a float matrix for the kernels, at 16 or 8 bits, with no calibration data."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.panels import FINE_COLUMNS, GROUP, PLANES, groups, plane_size
from inkstream.backends.cpu.quantize import pack_rows
from inkstream.backends.cpu.records import MATRIX
from inkstream.backends.cpu.vectors import padded
from inkstream.backends.decoder import Norm

BATCH_ROWS = 256  # converted to float32 at a time


class Matrix(NamedTuple):
    """A `MATRIX` record."""

    outputs: int
    columns: int
    weights: int
    scales: int
    multipliers: int
    fine_columns: int


def stored_columns(inputs: int, precision: int) -> int:
    return padded(inputs) if precision == 16 else groups(inputs) * GROUP + FINE_COLUMNS


def pack(weight: Tensor, norm: Norm | None, precision: int, arena: Arena) -> Matrix:
    outputs, inputs = weight.shape
    columns = stored_columns(inputs, precision)
    weights = arena.reserve(PLANES * plane_size(outputs, columns) * precision // 8)
    matrix = Matrix(outputs, columns, weights, arena.reserve(4 * padded(outputs)), 0, 0)
    if precision == 8:
        matrix = matrix._replace(
            multipliers=arena.reserve(padded(outputs) * groups(columns)),
            fine_columns=arena.keep(_sensitive_columns(weight, norm)),
        )
    record = np.array([matrix], MATRIX)
    batch, scratch = torch.zeros(BATCH_ROWS, columns), torch.empty(columns)
    for first in range(0, outputs, BATCH_ROWS):
        count = min(BATCH_ROWS, outputs - first)
        batch[:count, :inputs] = weight[first : first + count]
        pack_rows(record, first, count, batch.data_ptr(), scratch.data_ptr())
    return matrix


def _sensitive_columns(weight: Tensor, norm: Norm | None) -> Tensor:
    """Those with the largest inputs. After GPT-2's last norm, a few are 100 times the rest."""
    size = torch.zeros(padded(weight.shape[1]))
    if norm:
        size[: len(norm.weight)] = norm.weight**2 + (0 if norm.bias is None else norm.bias**2)
    return size.argsort(descending=True, stable=True)[:FINE_COLUMNS].int()
