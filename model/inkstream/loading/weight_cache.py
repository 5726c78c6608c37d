"""Keeps packed models between starts. Whatever goes wrong with it costs only packing again.

An entry is one file. It appears whole or not at all, so processes share the folder without a lock.
"""

import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from inkstream.backends.fit import RUNTIME_BYTES
from inkstream.backends.interface import MEBIBYTE
from inkstream.loading.archive import Archive, DamagedError, read_archive
from inkstream.machine import NO_FOLDER, cache_folder, default_threads, usable_memory
from inkstream.settings import LoadSettings

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "INKSTREAM_WEIGHT_CACHE_DIR"
SUFFIX = ".packed-model"
LEFT_FREE_BYTES = 1024 * MEBIBYTE
"""The cache never takes the last of a disk."""


class WeightCache:
    def __init__(self, asked: LoadSettings) -> None:
        self._asked = asked
        self._limit = asked.weight_cache_mb * MEBIBYTE

    @property
    def _folder(self) -> Path:
        given = self._asked.weight_cache_dir or os.environ.get(FOLDER_VARIABLE)
        return Path(given).expanduser() if given else cache_folder("weights")

    def get(self, name: str, stamp: str) -> Any:
        """What was put under this name with this stamp, or None."""
        if not self._limit:
            return None
        try:
            path = self._folder / f"{name}{SUFFIX}"
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid not in (os.geteuid(), 0):  # an entry is trusted as code is
                    logger.warning("Ignoring %s, which belongs to another user", path)
                    return None
                if status.st_size + RUNTIME_BYTES > usable_memory():
                    return None  # the caller goes on to refuse the model, with a remedy
                value = read_archive(file, stamp, self._asked.threads or default_threads())
        except DamagedError:
            logger.warning("Ignoring the damaged file %s", path)
            return None
        except NO_FOLDER:
            return None
        with suppress(OSError):  # the cache may be read-only
            os.utime(path)
        return value

    def put(self, name: str, stamp: str, value: object) -> bool:
        """Returns whether the value was kept."""
        if not self._limit:
            return False
        archive = Archive(value, stamp)
        remedy = f"Raise weight_cache_mb to {-(-archive.size // MEBIBYTE)}"
        if archive.size <= self._limit:
            try:
                self._write(self._folder / f"{name}{SUFFIX}", archive)
                return True
            except NO_FOLDER as error:
                remedy = f"Set {FOLDER_VARIABLE} to a writable folder with room ({error})"
        logger.warning(
            "Cannot keep the packed weights, so the next start will pack them again. %s", remedy
        )
        return False

    def _write(self, path: Path, archive: Archive) -> None:
        folder = path.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # its room comes first, as it is stale or damaged
        _evict(folder, self._limit - archive.size)
        if shutil.disk_usage(folder).free < archive.size + LEFT_FREE_BYTES:
            raise OSError(f"the disk under {folder} is nearly full")
        # What a killed process leaves has the suffix too, and so is evicted in its turn.
        descriptor, unfinished = tempfile.mkstemp(SUFFIX, "unfinished-", folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(archive.parts)
            Path(unfinished).replace(path)
        finally:
            Path(unfinished).unlink(missing_ok=True)
        _evict(folder, self._limit)  # others may have written meanwhile


def _evict(folder: Path, limit: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    entries = []
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(FileNotFoundError):  # another process may be evicting too
            entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (limit := limit - size) < 0:
            path.unlink(missing_ok=True)
