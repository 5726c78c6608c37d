"""How a matrix lies in memory.

A panel is the weights of 16 outputs. One line of it holds two neighbouring inputs of each, which is
what a single multiply-and-add instruction takes. A panel's lines are dealt out over planes that lie
far apart, because several long streams draw more from memory than one does:

    weights [PLANES, panels, inputs / 16, 16 outputs, 2 inputs]

8-bit weights are multiplied back to 16 bits by a whole number for each group of inputs:

    multipliers [panels, inputs / GROUP, 16 outputs]
"""

from inkstream.backends.cpu.compiler import inlined, shared
from inkstream.backends.cpu.memory import Pointer
from inkstream.backends.cpu.vectors import LANES, padded

LINE = 2 * LANES
PLANES = LANES // 2
GROUP = 2 * LANES
FINE_COLUMNS = LANES
"""An 8-bit matrix ends in copies of its most sensitive columns, which hold what rounding lost."""


@shared
def plane_size(outputs: int, inputs: int) -> int:
    """In elements. The extra lines keep the planes in different cache sets."""
    return padded(outputs) * inputs // PLANES + 18 * LINE


@shared
def groups(inputs: int) -> int:
    return -(-inputs // GROUP)


@inlined
def panel_of(weights: Pointer, inputs: int, output: int) -> Pointer:
    return weights + output // LANES * (inputs * LANES // PLANES)


@inlined
def multipliers_of(multipliers: Pointer, inputs: int, output: int) -> Pointer:
    """An output's first multiplier. The next is 16 further on."""
    return multipliers + (output // LANES * groups(inputs) * LANES + output % LANES)


@inlined
def element_of(panel: Pointer, plane: int, output: int, column: int) -> Pointer:
    pair = column // 2
    return panel + (pair % PLANES * plane + pair // PLANES * LINE + output % LANES * 2 + column % 2)


@inlined
def place_in_panel(row: Pointer, inputs: int, panel: Pointer, plane: int, output: int) -> None:
    for column in range(0, inputs, 2):
        pair = element_of(panel, plane, output, column)
        pair[0], pair[1] = row[column], row[column + 1]
