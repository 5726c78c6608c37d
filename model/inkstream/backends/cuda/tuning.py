"""How work is cut into tiles. No choice here changes a bit of any result, only the speed.

The defaults were reasoned out and not measured. `bench/gpu.py` times others on a GPU.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

FEW_ROWS = 64
ENOUGH_PROGRAMS = 128  # about one for each multiprocessor of a large GPU
MMA_RESULTS = 16 * 8


class Tiling(NamedTuple):
    """Of a product, within the 99 KB of shared memory that every GPU from Ampere on has."""

    row_tile: int
    output_tile: int
    input_tile: int
    num_warps: int
    num_stages: int

    def fitted(self, inputs: int, gated: bool) -> "Tiling":
        outputs, along = self.output_tile, self.input_tile
        if gated:  # a program then holds two tiles of weights
            outputs, along = (outputs // 2, along) if outputs > 16 else (outputs, along // 2)
        # Out of a loop of one turn, the compiler would move the bias to the start of the sum.
        along = min(along, max(16, next_power_of_2(inputs) // 2))
        warps = min(
            self.num_warps, self.row_tile * outputs // MMA_RESULTS
        )  # more would repeat work
        return self._replace(output_tile=outputs, input_tile=along, num_warps=warps)


class Tuning(NamedTuple):
    few_rows: tuple[Tiling, ...] = (
        Tiling(16, 64, 64, 4, 5),
        Tiling(16, 32, 128, 4, 5),
        Tiling(16, 16, 256, 2, 5),
    )
    """Reading the weights takes all the time, so these keep many bytes in flight."""
    many_rows: tuple[Tiling, ...] = (
        Tiling(128, 128, 64, 8, 3),
        Tiling(64, 64, 64, 4, 4),
        Tiling(32, 32, 128, 4, 4),
    )
    prefetch_bytes: int = 64 * 1024
    """With few rows, what a program asks for of its weights while it awaits its turn."""
    prompt_lanes: int = 64
    """How many queries of a prompt share each reading of the keys, at a head size up to 128."""

    def tiling(self, rows: int, outputs: int, inputs: int, gated: bool) -> Tiling:
        """The largest that still gives every multiprocessor a program."""
        for listed in self.few_rows if rows <= FEW_ROWS else self.many_rows:
            tiling = listed.fitted(inputs, gated)
            if cdiv(rows, tiling.row_tile) * cdiv(outputs, tiling.output_tile) >= ENOUGH_PROGRAMS:
                break
        return tiling
