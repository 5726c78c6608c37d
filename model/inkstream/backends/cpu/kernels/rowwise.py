"""The work between the products, in which each row stands alone."""

import math

from inkstream.backends.cpu.formats.layout import row_of
from inkstream.backends.cpu.formats.quantize import Side
from inkstream.backends.cpu.formats.registry import quantize_row, unpack_row
from inkstream.backends.cpu.records import ActivationCode, Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.maths import exact_gelu, sigmoid, silu, tanh_gelu
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int16s, int32s
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    lane_sum,
    load,
    load_some,
    maximum,
    multiply_add,
    padded,
    splat,
    store,
)


@kernel
def embed(op: Record, state: Record, block: Record) -> None:
    """A token's vector is read back from the packed matrix, which a tied head shares."""
    matrix, width = op.matrix, op.outputs
    for offset in range(block.rows):
        target = floats(op.target) + (block.first_row + offset) * op.target_stride
        token = int32s(state.tokens)[block.first_row + offset]
        unpack_row(matrix, token, target)
        scale = floats(matrix.scales)[token]
        for column in range(width):
            target[column] *= scale * floats(matrix.smoothing)[column]
        if op.scale != 1:
            for column in range(width):
                target[column] *= op.scale
        if op.position_table:
            position = floats(op.position_table) + (block.position + offset) * width
            for column in range(width):
                target[column] += position[column]


@inlined
def inverse_deviation(row: Pointer, width: int, mean: float, epsilon: float) -> float:
    squares = splat(0.0)
    for start in range(0, width, LANES):
        deviations = load_some(row + start, width - start, mean) - mean
        squares = multiply_add(deviations, deviations, squares)
    return 1 / math.sqrt(lane_sum(squares) / width + epsilon)


@kernel
def normalize(op: Record, row: Pointer, width: int, target: Pointer) -> None:
    total = splat(0.0)
    if op.centered:
        for start in range(0, width, LANES):
            total += load_some(row + start, width - start, 0.0)
    mean = lane_sum(total) / width
    scale = inverse_deviation(row, width, mean, op.epsilon)
    for start in range(0, width, LANES):
        values = (load(row + start) - mean) * scale * load(floats(op.norm_weight) + start)
        if op.norm_bias:
            values += load(floats(op.norm_bias) + start)
        store(target + start, values)


@kernel
def add_normed(op: Record, row: int, scratch: int) -> None:
    normed, target = floats(scratch), floats(op.target) + row * op.target_stride
    normalize(op, floats(op.source) + row * op.source_stride, op.inputs, normed)
    for start in range(0, op.inputs, LANES):
        x = load(normed + start)
        store(target + start, (load(target + start) + x if op.accumulate else x) * op.scale)


@kernel
def _activate(op: Record, row: int, target: Pointer) -> None:
    source = floats(op.source) + row * op.source_stride
    factors = floats(op.factors) + row * op.factors_stride
    for start in range(0, op.inputs, LANES):
        x = load(source + start)
        if op.activation == ActivationCode.TANH_GELU:
            x = tanh_gelu(x)
        elif op.activation == ActivationCode.GELU:
            x = exact_gelu(x)
        elif op.activation == ActivationCode.SIGMOID:
            x = sigmoid(x)
        else:
            x = silu(x) if op.activation == ActivationCode.SILU else maximum(splat(0.0), x)
        store(target + start, x * load(factors + start) if op.factors else x)


def scratch_bytes(matrix: Record) -> int:
    """What one thread needs for `prepare_row`, or for `add_normed` of such a row."""
    return int(4 * (padded(matrix["inputs"]) + matrix["work_size"]))


@kernel
def prepare_row(op: Record, state: Record, row: int, scratch: int) -> None:
    """Norm or activate a row, and quantize it for `multiply`."""
    source = floats(op.source) + row * op.source_stride
    if op.norm_weight:
        normed = source if op.keeps_norm else floats(scratch)
        normalize(op, source, op.inputs, normed)
        source = normed
    elif op.activation:
        _activate(op, row, floats(scratch))
        source = floats(scratch)
    if op.samples:
        for column in range(op.inputs):
            floats(op.samples)[row * op.inputs + column] = source[column]
    smoothed, smoothing = floats(scratch), floats(op.matrix.smoothing)
    for start in range(0, op.inputs, LANES):
        store(smoothed + start, load(source + start) * load(smoothing + start))
    target = row_of(int16s(state.quantized), op.matrix.row_size, row)
    work = floats(scratch) + padded(op.inputs)
    scale, correction = quantize_row(op.matrix, smoothed, Side.ACTIVATIONS, target, work)
    floats(state.quantized_scales)[row], int32s(state.corrections)[row] = scale, correction


@kernel
def keep_drawn(op: Record, row: int, draw: Record) -> None:
    source = floats(op.source) + draw.row * op.source_stride
    target = floats(op.target) + row * op.target_stride
    for start in range(0, op.outputs, LANES):
        store(target + start, load(source + start))
