"""The kernels' RoPE tables, which take time and memory only as far as a sequence has reached."""

import torch

from inkstream.backends.cpu.arena import Arena
from inkstream.positions import rotations
from inkstream.spec import RopeSpec

POSITIONS_AT_ONCE = 8192


class RopeTables:
    def __init__(self, context: int, arena: Arena) -> None:
        self._context = context
        self._arena = arena
        self._addresses: dict[RopeSpec, int] = {}
        self.filled = 0
        """How many positions are ready."""

    def address_of(self, rope: RopeSpec) -> int:
        """Of [context, rope.width] floats. Every table is asked for before any is filled."""
        if rope not in self._addresses:
            self._addresses[rope] = self._arena.reserve_lazily(4 * self._context * rope.width)
        return self._addresses[rope]

    def fill(self, positions: int) -> None:
        for start in range(self.filled, positions, POSITIONS_AT_ONCE):
            stop = min(start + POSITIONS_AT_ONCE, self._context)
            for rope, address in self._addresses.items():
                rows = rotations(torch.arange(start, stop), rope).flatten()
                self._arena.floats(address + 4 * start * rope.width, len(rows)).copy_(rows)
            self.filled = stop
