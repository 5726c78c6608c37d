"""The output, which is also the record of progress.

Answers are appended in input order, so after a kill the whole lines are the rows that are done.
A small file beside the output says which job they belong to.
"""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from inkstream.errors import InkstreamError
from inkstream_cli.batching.rows import Row

_ADVICE = "Start again with `overwrite`, or choose another `out`"


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._job_file = path.with_name(f"{path.name}.job")
        self._file = file
        self.done = 0
        self.failed = 0

    def resume(self, job: dict[str, Any], rows: Iterator[Row]) -> None:
        """Take from `rows` those that are answered. Nothing is changed if `job` is another."""
        self._file.seek(0)
        if not self._file.read(1):
            return
        try:
            earlier = dict(json.loads(self._job_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise InkstreamError(f"{self._path} exists already. {_ADVICE}") from None
        if changed := [name for name in job if earlier.get(name) != job[name]]:
            raise InkstreamError(f"{self._path} was begun with another {changed[0]}. {_ADVICE}")
        end = self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            answer, row = _parse(line), next(rows, None)
            if row is None or answer.get("line") != row.line:
                raise InkstreamError(f"{self._path} was edited at line {self.done + 1}. {_ADVICE}")
            self._count(answer)
            end += len(line)
        self._file.truncate(end)

    def begin(self, job: dict[str, Any]) -> None:
        """Empty the output first, so that old answers never stand under a new job."""
        self._file.truncate(0)
        self._job_file.write_text(json.dumps(job), encoding="utf-8")

    def append(self, answer: dict[str, Any]) -> None:
        self._file.write(f"{json.dumps(answer, default=list)}\n".encode())
        self._file.flush()
        self._count(answer)

    def _count(self, answer: dict[str, Any]) -> None:
        self.done += 1
        self.failed += "error" in answer


def _parse(line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}


@contextmanager
def open_output(path: Path, source: Path) -> Iterator[Output]:
    if path.exists() and (not path.is_file() or path.samefile(source)):
        raise InkstreamError(f"`out` must be a regular file other than the input, not {path}")
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Output(path, file)
    except BlockingIOError:
        raise InkstreamError(f"another batch is writing {path}") from None
    except OSError as error:
        raise InkstreamError(f"cannot write {error.filename or path}: {error.strerror}") from None
