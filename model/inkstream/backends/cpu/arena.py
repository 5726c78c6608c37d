"""Owns the memory that kernels know by address. All of it starts as zeros."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inkstream.backends.cpu.simd.pointers import CACHE_LINE
from inkstream.backends.interface import MEBIBYTE
from inkstream.errors import DeviceError

REGION_BYTES = 256 * MEBIBYTE


class Arena:
    """Memory comes straight from the system, so a page is resident only once it has been used."""

    def __init__(self) -> None:
        self._regions: list[NDArray[np.uint8]] = []
        self._used: dict[int, int] = {}
        self._start = self._next = self._end = 0

    def reserve(self, size: int) -> int:
        """Bytes that will all be used. They lie end to end, to fill the huge pages under them."""
        size = -(-size // CACHE_LINE) * CACHE_LINE
        if self._next + size > self._end:
            length = max(size, REGION_BYTES)
            self._start = self._next = self.reserve_lazily(length)
            self._end = self._next + length
        address, self._next = self._next, self._next + size
        self._used[self._start] = self._next - self._start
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

    def keep(self, values: ArrayLike | None) -> int:
        """The address of a copy of an array or a tensor, or 0 for None."""
        if values is None:
            return 0
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        address = self.reserve(len(content))
        self.view(address, len(content))[:] = content
        return address

    def contents(self) -> dict[int, NDArray[np.uint8]]:
        """Views of all that `reserve` has handed out, by their addresses."""
        return {start: self.view(start, size) for start, size in self._used.items()}

    def floats(self, address: int, count: int) -> NDArray[np.float32]:
        return self.view(address, 4 * count).view(np.float32)

    def view(self, address: int, size: int) -> NDArray[np.uint8]:
        """Reserved bytes. A view keeps its memory alive."""
        for region in self._regions:
            if 0 <= (offset := address - region.ctypes.data) < len(region):
                return region[offset : offset + size]
        raise ValueError(f"address {address:#x} is not in this arena")
