"""Rows of weights and of activations, to and from the form of their matrix's precision."""

from inkstream.backends.cpu.formats import groups
from inkstream.backends.cpu.formats.groups import place_groups, quantize_groups, read_groups
from inkstream.backends.cpu.formats.panels import element_of, panel_of, place_in_panel
from inkstream.backends.cpu.formats.quantize import LARGEST_NORM, Side, quantize, surplus_of
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import kernel
from inkstream.backends.cpu.simd.pointers import Pointer, floats
from inkstream.backends.cpu.simd.vectors import padded


def row_size(inputs: int, precision: int) -> int:
    """How many int16 a quantized row takes."""
    return groups.row_size(inputs) if precision == 8 else padded(inputs)


@kernel
def quantize_operand(
    matrix: Record, row: Pointer, side: Side, target: Pointer, work: Pointer
) -> tuple[float, int]:
    """Returns the row's scale and surplus. `work` has `groups.work_size` floats."""
    if matrix.precision == 8:
        return quantize_groups(matrix, row, side, target, work), 0
    scale = quantize(row, matrix.inputs, target, LARGEST_NORM, side.largest_element)
    return scale, surplus_of(target, matrix.columns)


@kernel
def place_weights(matrix: Record, output: int, quantized: Pointer) -> None:
    if matrix.precision == 8:
        place_groups(matrix, output, quantized)
    else:
        place_in_panel(quantized, matrix.columns, panel_of(matrix, output), matrix.plane, output)


@kernel
def read_weights(matrix: Record, output: int, target: Pointer) -> None:
    """An output's weights as floats again."""
    if matrix.precision == 8:
        read_groups(matrix, output, target)
    else:
        for column in range(matrix.inputs):
            target[column] = element_of(panel_of(matrix, output), matrix.plane, output, column)[0]
    scale = floats(matrix.scales)[output]
    for column in range(matrix.inputs):
        target[column] *= scale * floats(matrix.damping)[column]
