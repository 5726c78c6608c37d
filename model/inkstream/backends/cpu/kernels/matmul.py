"""The matrix product: exact integer sums, then their scales, the bias and the residual."""

from inkstream.backends.cpu.formats.layout import extras_of, panel_of
from inkstream.backends.cpu.formats.loops import Panel
from inkstream.backends.cpu.formats.registry import multiply_panel
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import kernel
from inkstream.backends.cpu.simd.maths import tanh
from inkstream.backends.cpu.simd.pointers import floats, int16s, int32s, prefetch
from inkstream.backends.cpu.simd.vectors import LANES, load, multiply_add, splat, store, to_floats


def scratch_bytes(rows: int) -> int:
    """What one thread needs for `multiply`."""
    return 4 * LANES * (rows + 1)


@kernel
def multiply(op: Record, state: Record, rows: int, output: int, scratch: int) -> None:
    """The quantized rows times the panel that begins with `output`."""
    matrix, x, sums = op.matrix, int16s(state.quantized), int32s(scratch)
    weights, extras = panel_of(matrix, output), extras_of(matrix, output)
    panel = Panel(weights, extras, matrix.plane, matrix.columns // LANES, matrix.row_size)
    targets = floats(op.target) + output
    for row in range(rows):  # far apart, and for the head far from any cache
        prefetch(targets + row * op.target_stride)
    multiply_panel(matrix, panel, x, rows, sums)
    corrections = load(int32s(matrix.corrections) + output)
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
