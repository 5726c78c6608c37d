"""A file that holds one Python value with large arrays in it, and that is verified as it is read.

    SHA-256 of the index [32]    length of the index [8]    the index    the arrays, end to end

The index has the value's pickle without its arrays, and a CRC-32 of each chunk of them. The arrays
are read into huge pages. A mapped file would have those only on some systems, and could change
after it had been verified.
"""

import hashlib
import mmap
import os
import pickle
import struct
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, BinaryIO

from inkstream.backends.cpu.arena import Arena
from inkstream.backends.interface import MEBIBYTE

CHUNK_BYTES = 2 * MEBIBYTE
"""A chunk is still in the processor's cache when its checksum is taken."""
_HEADER = struct.Struct("<32sQ")


class DamagedError(Exception):
    """The file is not as it was written."""


class Archive:
    """A value that is ready to be written. Its arrays are not copied."""

    def __init__(self, value: object, stamp: str) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        arrays = [buffer.raw() for buffer in buffers]
        checksums = list(map(zlib.crc32, _chunks(arrays)))
        index = pickle.dumps((stamp, pickled, list(map(len, arrays)), checksums))
        header = _HEADER.pack(hashlib.sha256(index).digest(), len(index))
        self.parts = [memoryview(header + index), *arrays]
        self.size = sum(map(len, self.parts))


def read_archive(file: BinaryIO, stamp: str, threads: int) -> Any:
    """The value, or None if it was written with another stamp."""
    header, file_size = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
    digest, length = _HEADER.unpack(header.ljust(_HEADER.size))
    index = file.read(min(length, file_size))
    if hashlib.sha256(index).digest() != digest:
        raise DamagedError
    written_stamp, pickled, sizes, checksums = pickle.loads(index)
    if written_stamp != stamp:
        return None

    arena = Arena()
    *starts, total = accumulate((size + -size % mmap.PAGESIZE for size in sizes), initial=0)
    memory = arena.view(arena.reserve_lazily(total), total).data
    arrays = [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    chunks = _chunks(arrays)

    def fill(chunk: memoryview, offset: int) -> int | None:
        whole = os.preadv(file.fileno(), [chunk], offset) == len(chunk)
        return zlib.crc32(chunk) if whole else None

    with ThreadPoolExecutor(threads) as pool:
        offsets = accumulate(map(len, chunks), initial=file.tell())
        if list(pool.map(fill, chunks, offsets)) != checksums:
            raise DamagedError
    return pickle.loads(pickled, buffers=arrays)


def _chunks(arrays: Iterable[memoryview]) -> list[memoryview]:
    return [
        array[start : start + CHUNK_BYTES]
        for array in arrays
        for start in range(0, len(array), CHUNK_BYTES)
    ]
