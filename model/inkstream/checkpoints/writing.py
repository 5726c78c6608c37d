"""Writing so that a crash or a full disk at any moment leaves the old thing or the new, whole.

One file is written under another name and renamed. A model is several files, so they are first
written to a subfolder, and one rename makes that the pending model, which readers prefer.
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from inkstream.checkpoints.files import COMPANIONS, PENDING, WEIGHTS
from inkstream.errors import CheckpointError

PARTIAL = ".partial"
"""Ends the name of a file that is still being written."""
_STAGING = PENDING + PARTIAL


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Blame `path` for whatever the system refuses inside."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written ({error.strerror}). Make room, or choose another folder"
        ) from error


def write_file(path: Path, data: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could keep the rename and lose the data
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def replace_model(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make `files` the folder's model. Files that belong to no model are left alone."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        finish_replacing(folder)
        others = (files.keys() | COMPANIONS) - {WEIGHTS}
        if all(_contents(folder / name) == files.get(name) for name in others):
            write_file(folder / WEIGHTS, files[WEIGHTS])
            return
        staging = folder / _STAGING
        try:
            for name, data in files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                write_file(staging / name, data)
            _flush(staging)
            staging.replace(folder / PENDING)  # from here on, readers get the new model
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Put a pending model in place. It stays whole until the end, so this can be run again."""
    pending, staging = folder / PENDING, folder / _STAGING
    with writing(folder):
        shutil.rmtree(staging, ignore_errors=True)
        if not pending.is_dir():
            return
        _flush(folder)
        names = [str(path.relative_to(pending)) for path in pending.rglob("*") if path.is_file()]
        for name in (*names, *COMPANIONS):
            (folder / name).unlink(missing_ok=True)
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            try:
                (folder / name).hardlink_to(pending / name)
            except OSError:  # not every file system has links
                write_file(folder / name, (pending / name).read_bytes())
        _flush(folder)
        pending.replace(staging)
        shutil.rmtree(staging)


def _contents(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _flush(folder: Path) -> None:
    """Get a folder's entries onto the disk, so that a power cut cannot reorder the steps."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
