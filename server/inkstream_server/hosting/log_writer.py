"""Writes the log from a thread, so that a stderr that nobody reads never stops the server."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

STDERR = 2
MAX_WAITING_LINES = 10_000
"""Further ones are dropped, and counted."""
FLUSH_SECONDS = 2


@contextmanager
def logging_in_background() -> Iterator[None]:
    root, writer = logging.getLogger(), _Writer()
    previous, root.handlers = root.handlers, [writer]
    try:
        yield
    finally:
        root.handlers = previous
        writer.finish()


class _Writer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="inkstream-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        if self._dropped:
            self._lines.put(f"{self._dropped} lines were dropped while the log was not being read")
            self._dropped = 0
        self._lines.put(self.format(record))

    def finish(self) -> None:
        self._lines.put(None)
        self._thread.join(FLUSH_SECONDS)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                # Blocking in sys.stderr would hold its lock, which Python needs in order to exit.
                os.write(STDERR, f"{line}\n".encode(errors="backslashreplace"))
