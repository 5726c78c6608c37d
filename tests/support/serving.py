"""A real server on a loopback socket, and ways to watch and pace its engine."""

import logging
import threading
import time
from contextlib import contextmanager

from inkstream_server.app import create_app
from inkstream_server.hosting.server import bind, create_server, url_of
from inkstream_server.settings import Settings

PATIENCE_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


@contextmanager
def hosted(model, **settings):
    """Serve `model` from a thread of this process, and yield its URL, uvicorn and that thread."""
    server = create_server(create_app(model, Settings(**settings)))
    with bind("127.0.0.1", 0) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield url, server, thread
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(model, **settings):
    """Yield the URL alone."""
    with hosted(model, **settings) as (url, _, _):
        yield url


def complaints_in(caplog):
    """What has been logged, apart from each request's own line."""
    return [record for record in caplog.records if record.levelno > logging.INFO]


class Gate:
    """Lets an engine's steps through one by one: `tiny_model(wrap=gate.around)`.

    It starts open. Open it again before the engine is closed.
    """

    def __init__(self):
        self._changed = threading.Condition()
        self._allowed = float("inf")
        self._launched = 0
        self.blocked = False

    def around(self, backend):
        launch = backend.launch

        def gated_launch(step):
            with self._changed:
                self.blocked = True
                self._changed.wait_for(lambda: self._launched < self._allowed, PATIENCE_SECONDS)
                self.blocked = False
                self._launched += 1
            return launch(step)

        backend.launch = gated_launch
        return backend

    def allow(self, steps):
        """Let this many more steps start, and hold the one after them."""
        with self._changed:
            self._allowed = self._launched + steps
            self._changed.notify_all()

    def open(self):
        self.allow(float("inf"))
