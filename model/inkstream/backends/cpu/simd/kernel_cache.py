"""Keeps compiled kernels between runs. Whatever goes wrong with it costs only a recompile.

numba's own cache watches one source file, runs damaged code, and needs a writable folder.
Here an entry is one file, named after all that its code depends on. It holds a SHA-256 of its
name and content, and then numba's pickle of the code. It appears whole or not at all, so processes
can share the folder without a lock.
"""

import hashlib
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

from inkstream.backends.cpu.simd.fingerprint import fingerprint
from inkstream.machine import NO_FOLDER, cache_folder

logger = logging.getLogger(__name__)

ENTRIES_PER_KERNEL = 32
"""The most recently used are kept, for other versions and processors that share the folder."""

CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Takes the place of numba's cache in the dispatcher of one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Unlike numba's cache, this leaves `target_context` without its implementations of NumPy.
        # Compiled code needs none, and importing them takes a quarter of a start.
        name = self._entry_name(sig, target_context.codegen())
        code = _read(name)
        if code is None:
            logger.info(
                "Compiling the CPU kernels (%s). Later starts will reuse them",
                self._function.__name__,
            )
            return None
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(code))

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:
            return  # the code holds addresses in this process
        try:
            _write(self._entry_name(sig, cres.codegen), serialize.dumps(cres._reduce()))
        except NO_FOLDER as error:
            logger.warning(
                "Cannot keep the compiled kernels, so the next start will compile them again. "
                "Set XDG_CACHE_HOME to a writable folder (%s)",
                error,
            )
        else:
            _prune(self._function.__name__)

    def _entry_name(self, signature: Any, codegen: Any) -> str:
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        options = int(numba.config.OPT), numba.config.BOUNDSCHECK
        processor = codegen.magic_tuple()
        target = repr((signature, versions, np.__version__, options, processor))
        key = hashlib.sha256(target.encode() + fingerprint(self._function))
        return f"{self._function.__name__}-{key.hexdigest()[:32]}"


def _folder() -> Path:
    return cache_folder("cpu-kernels")


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(name: str) -> bytes | None:
    try:
        path = _folder() / name
        content = path.read_bytes()
    except NO_FOLDER:
        return None
    checksum, code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    if checksum != _checksum(name, code):
        logger.warning("Ignoring the damaged kernel %s", path)
        return None
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)
    return code


def _write(name: str, code: bytes) -> None:
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f"{name}.{uuid.uuid4().hex}"
    try:
        unfinished.write_bytes(_checksum(name, code) + code)
        unfinished.replace(folder / name)
    finally:
        unfinished.unlink(missing_ok=True)


def _prune(kernel: str) -> None:
    with suppress(OSError):  # another process may be pruning too
        entries = sorted(_folder().glob(f"{kernel}-*"), key=os.path.getmtime)
        for entry in entries[:-ENTRIES_PER_KERNEL]:
            entry.unlink()
