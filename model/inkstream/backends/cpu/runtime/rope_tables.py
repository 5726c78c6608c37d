"""The kernels' RoPE tables, which take time and memory only as far as a sequence has reached."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.image import Rope
from inkstream.reproducible import cos_and_sin

POSITIONS_AT_ONCE = 1024


class RopeTables:
    """Each table is [rows, width]: the cosines of a position's angles, and then their sines."""

    def __init__(self, ropes: Mapping[int, Rope], rows: int, arena: Arena) -> None:
        self._rows, self._ropes, self._arena = rows, ropes, arena
        self.addresses = {
            key: arena.reserve_lazily(4 * rows * 2 * len(rope.frequencies))
            for key, rope in ropes.items()
        }
        self.filled = 0
        """How many rows are ready."""

    def fill(self, rows: int) -> None:
        for start in range(self.filled, rows, POSITIONS_AT_ONCE):
            stop = min(start + POSITIONS_AT_ONCE, self._rows)
            for key, rope in self._ropes.items():
                angles = _angles(rope, np.arange(start, stop, dtype=np.float32)).astype(np.float64)
                part = np.hstack(cos_and_sin(angles)) * rope.gain
                first = self.addresses[key] + 4 * start * part.shape[1]
                self._arena.floats(first, part.size)[:] = part.ravel()
            self.filled = stop


def _angles(rope: Rope, rows: NDArray[np.float32]) -> NDArray[np.floating]:
    """They are rounded to float32, as they are when a model is trained."""
    angles = np.outer(rows, np.array(rope.frequencies, np.float32))
    if rope.switch:
        positions = rows[rows >= rope.switch] - rope.switch
        angles[rows >= rope.switch] = np.outer(
            positions, np.array(rope.long_frequencies, np.float32)
        )
    return angles
