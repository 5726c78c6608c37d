"""The kernels' RoPE tables, which take time and memory only as far as a sequence has reached."""

from collections.abc import Mapping

import numpy as np

from inkstream.backends.cpu.arena import Arena
from inkstream.backends.cpu.image import Rope
from inkstream.reproducible import cos_and_sin

POSITIONS_AT_ONCE = 1024


class RopeTables:
    """Each table is [context, width]: the cosines of a position's angles, and then their sines."""

    def __init__(self, ropes: Mapping[int, Rope], context: int, arena: Arena) -> None:
        self._context, self._ropes, self._arena = context, ropes, arena
        self.addresses = {
            key: arena.reserve_lazily(4 * context * 2 * len(rope.frequencies))
            for key, rope in ropes.items()
        }
        self.filled = 0
        """How many positions are ready."""

    def fill(self, positions: int) -> None:
        for start in range(self.filled, positions, POSITIONS_AT_ONCE):
            stop = min(start + POSITIONS_AT_ONCE, self._context)
            places = np.arange(start, stop, dtype=np.float32)
            for key, rope in self._ropes.items():
                # The angles are rounded to float32, as they are when a model is trained.
                angles = np.outer(places, np.array(rope.frequencies, np.float32)).astype(np.float64)
                rows = np.hstack(cos_and_sin(angles)) * rope.gain
                first = self.addresses[key] + 4 * start * rows.shape[1]
                self._arena.floats(first, rows.size)[:] = rows.ravel()
            self.filled = stop
