"""The matrix product: exact integer sums, then their scales, the bias and the residual."""

from inkstream.backends.cpu.formats.registry import multiply_panels
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.maths import tanh
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int16s, int32s, prefetch
from inkstream.backends.cpu.simd.vectors import LANES, load, multiply_add, splat, store, to_floats


def scratch_bytes(rows: int) -> int:
    """What one thread needs for `multiply`."""
    return 2 * 4 * LANES * (rows + 1)


@kernel
def multiply(op: Record, state: Record, rows: int, first: int, count: int, scratch: int) -> None:
    """The quantized rows times `count` panels, one or two, from the output `first` on."""
    sums = int32s(scratch)
    for row in range(rows):  # far apart, and for the head far from any cache
        targets = floats(op.target) + (first + row * op.target_stride)
        prefetch(targets)
        prefetch(targets + (count - 1) * LANES)
    for index in range(count):
        prefetch(floats(op.matrix.scales) + (first + index * LANES))
    multiply_panels(op.matrix, first, count, int16s(state.quantized), rows, sums)
    for index in range(count):
        _finish(op, state, rows, first + index * LANES, sums + index * (rows + 1) * LANES)


@inlined
def _finish(op: Record, state: Record, rows: int, output: int, sums: Pointer) -> None:
    matrix, targets = op.matrix, floats(op.target) + output
    corrections = load(int32s(matrix.corrections) + output) if matrix.corrections else splat(0)
    scales = load(floats(matrix.scales) + output)
    bias = load(floats(op.bias) + output) if op.bias else splat(0.0)
    for row in range(rows):
        exact = to_floats(load(sums + row * LANES) - corrections - int32s(state.corrections)[row])
        result = multiply_add(exact * scales, floats(state.quantized_scales)[row], bias)
        target = targets + row * op.target_stride
        store(target, result + load(target) if op.accumulate else result)
    if op.cap:
        for row in range(rows):
            target = targets + row * op.target_stride
            store(target, tanh(load(target) * (1 / op.cap)) * op.cap)
