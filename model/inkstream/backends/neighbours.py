"""A model's part of a memory budget that it shares with other models."""

from collections.abc import Sequence
from typing import NamedTuple

from inkstream.backends.fit import KV_SHARE
from inkstream.backends.interface import MEBIBYTE
from inkstream.errors import DeviceError


class Neighbours(NamedTuple):
    """The bytes of each other model's weights, in the order in which they are started."""

    earlier: Sequence[int] = ()
    later: Sequence[int] = ()

    def part_of_host(self, spare: int) -> int:
        """In bytes, of what the model's KV cache could take if it were alone."""
        others = [*self.earlier, *self.later]
        return _part(spare - KV_SHARE * sum(others), others) if others else spare

    def part_of_gpu(self, free: int, share: float) -> int:
        """In bytes. The earlier models have taken theirs, and caches get `share` of the rest."""
        return _part(share * (free - sum(self.later)), self.later)


ALONE = Neighbours()


def _part(spare: float, others: Sequence[int]) -> int:
    if (part := int(spare) // (1 + len(others))) < MEBIBYTE:
        raise DeviceError(
            f"the model does not fit beside the {sum(others) / MEBIBYTE:,.0f} MB that other models "
            "take. Serve fewer or smaller models, lower `precision`, or set speculation to off"
        )
    return part
