"""Digests of everything that decides a packed model's bytes. No large file is read whole."""

import hashlib
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from numba.core.registry import cpu_target

from inkstream.backends.interface import MEBIBYTE
from inkstream.checkpoints.repository import Repository
from inkstream.checkpoints.source import Source
from inkstream.errors import CheckpointError
from inkstream.settings import LoadSettings

PACKAGE = Path(__file__).parents[1]
NO_PART_IN_PACKING = ("backends/cuda", "chat", "engine", "sampling/grammar", "training")
LIBRARIES = ("llvmlite", "numba", "numpy", "torch")
MODEL_FILES = ("*.json", "*.safetensors", "*/*.json", "*/*.safetensors")


def entry_name(source: Source, asked: LoadSettings) -> str:
    """Where the model lies, how it is to be packed, and by what. Its next version has the same."""
    folders = [each.folder.resolve() for each in source.repositories]
    processor = cpu_target.target_context.codegen().magic_tuple()
    return _digest(folders, asked.precision, asked.speculation, processor, _code())[:32]


def stamp_of(source: Source) -> str:
    """The state of the model's files. Nothing is downloaded."""
    return _digest([(file, _state(file)) for each in source.repositories for file in _files(each)])


def _files(repository: Repository) -> list[Path]:
    folder = repository.folder.resolve()
    files = {file for pattern in MODEL_FILES for file in folder.glob(pattern)}
    with suppress(CheckpointError):  # an index may name its shards as it likes
        files.update(folder / name for name in Repository("", folder).weight_files())
    return sorted(files)


def _state(path: Path) -> object:
    """A program can set a file's time of modification, but not its time of change.

    A small file can be written twice within a tick of those clocks, so its content counts too.
    """
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                status, start = path.stat(), hashlib.sha256(file.read(MEBIBYTE)).hexdigest()
            return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, start
    return None


@cache
def _code() -> str:
    names = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))
    sources = [
        (name, (PACKAGE / name).read_bytes())
        for name in names
        if not name.startswith(tuple(f"{folder}/" for folder in NO_PART_IN_PACKING))
    ]
    return _digest(sources, sys.implementation.cache_tag, list(map(version, LIBRARIES)))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
