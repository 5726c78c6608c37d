"""Where the state of a model's recurrent layers lies in the pages that a sequence holds for it.

A state is a row of equal *cells* of float32, and a page takes as many whole cells as fit it.

    a convolution's cell    [ring, group]: the latest inputs of a group of channels
    a delta rule's cell     [key size, 32]: a strip of one head's matrix, from keys to values

The input at position p lies in row `p % ring`, so nothing is ever shifted.
"""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from inkstream.backends.interface import MOST_DRAFTS
from inkstream.spec import STRIP, AttentionSpec, DeltaRuleSpec, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

LEAST_CELL = 1024


class LayerCells(NamedTuple):
    """A layer's cells: those of its convolution, and then any strips."""

    first: int
    ring: int
    group: int
    groups: int

    @property
    def first_strip(self) -> int:
        return self.first + self.groups


class StateLayout:
    def __init__(self, spec: ModelSpec, kv_bytes: int) -> None:
        """`kv_bytes` is what the keys and values take of a page."""
        mixers = {
            index: layer.mixer
            for index, layer in enumerate(spec.layers)
            if not isinstance(layer.mixer, AttentionSpec)
        }
        rules = [each for each in mixers.values() if isinstance(each, DeltaRuleSpec)]
        self.rewinds = not rules
        """Whether a span may begin up to `MOST_DRAFTS` before the end of the last one."""
        spare = MOST_DRAFTS if self.rewinds else 0  # so wrong drafts overwrite nothing needed
        rings = {index: max(1, each.taps - 1 + spare) for index, each in mixers.items()}
        tallest = max([0, *rings.values(), *(each.key_size for each in rules)])
        self.cell = max(LEAST_CELL, tallest * STRIP)

        self.layers: dict[int, LayerCells] = {}
        cells = 0
        for index, mixer in mixers.items():
            group = self.cell // rings[index] // STRIP * STRIP
            own = LayerCells(cells, rings[index], group, -(-mixer.channels // group))
            strips = mixer.width // STRIP if isinstance(mixer, DeltaRuleSpec) else 0
            self.layers[index], cells = own, own.first_strip + strips

        self.page_bytes = max(kv_bytes, 4 * self.cell) if cells else kv_bytes
        self.cells_per_page = self.page_bytes // (4 * self.cell)
        self.pages = cells and -(-cells // self.cells_per_page)


def split_pages(pool: "Tensor", shapes: Sequence[tuple[int, ...]]) -> list["Tensor"]:
    """Views [pages, *shape] of each layer's keys and values, in a pool of whole pages."""
    sizes = [prod(shape) for shape in shapes]
    parts = pool[:, : sum(sizes)].split(sizes, dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
