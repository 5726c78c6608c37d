"""The work between the products, in which each row stands alone."""

import math

from inkstream.backends.cpu.compiler import inlined, kernel
from inkstream.backends.cpu.maths import exact_gelu, silu, tanh_gelu
from inkstream.backends.cpu.memory import Pointer, floats, int8s, int16s, int32s, uint8s
from inkstream.backends.cpu.panels import (
    FINE_COLUMNS,
    GROUP,
    element_of,
    multipliers_of,
    panel_of,
    plane_size,
)
from inkstream.backends.cpu.quantize import LARGEST_NORM, quantize
from inkstream.backends.cpu.records import ActivationCode, Record
from inkstream.backends.cpu.vectors import (
    LANES,
    Vector,
    lane_sum,
    load,
    load_some,
    maximum,
    multiply_add,
    splat,
    store,
)


@kernel
def _unpack(matrix: Record, output: int, width: int, target: Pointer) -> None:
    columns, scale = matrix.columns, floats(matrix.scales)[output]
    plane = plane_size(matrix.outputs, columns)
    if matrix.multipliers:
        coarse_panel = panel_of(int8s(matrix.weights), columns, output)
        multipliers = multipliers_of(uint8s(matrix.multipliers), columns, output)
        for column in range(width):
            weight = element_of(coarse_panel, plane, output, column)[0]
            target[column] = weight * multipliers[column // GROUP * LANES] * scale
    else:
        panel = panel_of(int16s(matrix.weights), columns, output)
        for column in range(width):
            target[column] = element_of(panel, plane, output, column)[0] * scale


@kernel
def embed(op: Record, state: Record, block: Record) -> None:
    """A token's vector is read back from the packed matrix, which a tied head shares."""
    width = op.outputs
    for offset in range(block.rows):
        target = floats(op.target) + (block.first_row + offset) * op.target_stride
        _unpack(op.matrix, int32s(state.tokens)[block.first_row + offset], width, target)
        if op.position_table:
            position = floats(op.position_table) + (block.position + offset) * width
            for column in range(width):
                target[column] += position[column]


@kernel
def normalize(op: Record, state: Record, row: Pointer, width: int, target: Pointer) -> None:
    total = squares = splat(0.0)
    if state.centered:
        for start in range(0, width, LANES):
            total += load_some(row + start, width - start, 0.0)
    mean = lane_sum(total) / width
    for start in range(0, width, LANES):
        deviations = load_some(row + start, width - start, mean) - mean
        squares = multiply_add(deviations, deviations, squares)
    scale = 1 / math.sqrt(lane_sum(squares) / width + state.epsilon)
    for start in range(0, width, LANES):
        values = (load(row + start) - mean) * scale * load(floats(op.norm_weight) + start)
        if op.norm_bias:
            values += load(floats(op.norm_bias) + start)
        store(target + start, values)


@kernel
def quantize_row(op: Record, state: Record, row: int, scratch: int) -> None:
    """Make a row ready for `multiply`."""
    source = floats(op.source) + row * op.source_stride
    if op.norm_weight:
        normalize(op, state, source, op.inputs, floats(scratch))
        source = floats(scratch)
    target = int16s(state.quantized) + row * op.matrix.columns
    floats(state.quantized_scales)[row] = quantize(source, op.inputs, target, LARGEST_NORM)
    if op.matrix.fine_columns:
        copies = target + (op.matrix.columns - FINE_COLUMNS)
        for index in range(FINE_COLUMNS):
            copies[index] = target[int32s(op.matrix.fine_columns)[index]]


@inlined
def _activation(kind: int, x: Vector) -> Vector:
    if kind == ActivationCode.TANH_GELU:
        return tanh_gelu(x)
    if kind == ActivationCode.EXACT_GELU:
        return exact_gelu(x)
    return silu(x) if kind == ActivationCode.SILU else maximum(splat(0.0), x)


@kernel
def activate(op: Record, state: Record, row: int) -> None:
    """In place. A gate's other half is spoilt only where it has already been read."""
    values = floats(op.target) + row * op.target_stride
    for start in range(0, op.outputs, LANES):
        result = _activation(state.activation, load(values + start))
        if state.gated:
            result = result * load(values + (op.outputs + start))
        store(values + start, result)


@kernel
def keep_drawn(op: Record, row: int, draw: Record) -> None:
    source = floats(op.source) + draw.row * op.source_stride
    target = floats(op.target) + row * op.target_stride
    for start in range(0, op.outputs, LANES):
        store(target + start, load(source + start))
