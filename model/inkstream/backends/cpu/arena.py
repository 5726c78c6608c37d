"""Owns the memory that kernels know by address. All of it starts as zeros."""

import mmap
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inkstream.backends.cpu.simd.pointers import CACHE_LINE
from inkstream.backends.interface import MEBIBYTE
from inkstream.errors import DeviceError

REGION_BYTES = 256 * MEBIBYTE


class Arena:
    """Memory comes straight from the system, so a page is resident only once it has been used."""

    def __init__(self) -> None:
        self._regions: list[NDArray[np.uint8]] = []
        self._next = self._end = 0

    def reserve(self, size: int) -> int:
        """Bytes that will all be used. They lie end to end, to fill the huge pages under them."""
        size = -(-size // CACHE_LINE) * CACHE_LINE
        if self._next + size > self._end:
            length = max(size, REGION_BYTES)
            self._next = self.reserve_lazily(length)
            self._end = self._next + length
        address, self._next = self._next, self._next + size
        return address

    def reserve_lazily(self, size: int) -> int:
        """Bytes of which only a part may ever be used. A little more can safely be read."""
        try:
            region = mmap.mmap(-1, size + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise DeviceError(
                f"cannot reserve {size // MEBIBYTE} MB of memory. "
                "Lower kv_cache_mb or max_batch, or use a smaller model"
            ) from error
        with suppress(AttributeError, OSError):  # not every system has huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
        self._regions.append(np.frombuffer(region, np.uint8))
        return self._regions[-1].ctypes.data

    def keep(self, values: Tensor | None) -> int:
        """The address of a copy of some 32-bit values, or 0 for None."""
        if values is None:
            return 0
        address = self.reserve(values.nbytes)
        self.floats(address, values.numel()).view(values.dtype).copy_(values.flatten())
        return address

    def floats(self, address: int, count: int) -> Tensor:
        """A view of reserved memory."""
        for region in self._regions:
            if 0 <= (offset := address - region.ctypes.data) < len(region):
                return torch.from_numpy(region[offset : offset + 4 * count].view(np.float32))
        raise ValueError(f"address {address:#x} is not in this arena")
