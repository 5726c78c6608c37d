"""Puts the app on a socket, with uvicorn. Nothing else in the server handles signals."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import cast

import uvicorn
from fastapi import FastAPI

from inkstream.errors import InkstreamError
from inkstream_server.hosting.connection import Connection
from inkstream_server.hosting.lobby import Lobby, raise_file_limit
from inkstream_server.serving.catalog import Catalog

logger = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 2.0
"""For clients to read their errors, before the server goes."""


def bind(host: str, port: int) -> socket.socket:
    """Try the port before the model loads. Connections are refused until `listen`."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from error
    return listener


def listen(listener: socket.socket) -> None:
    """Two servers that are both loading can bind one port. Only the first can listen on it."""
    try:
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from error


def _cannot_listen(host: str, port: int, error: OSError) -> InkstreamError:
    return InkstreamError(
        f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port"
    )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """While the model loads there is nothing to drain, and process 1 has no default handler."""
    previous = signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=cast(type[Connection], partial(Connection, Lobby(raise_file_limit()))),
        timeout_keep_alive=app.state.settings.keep_alive_seconds,
        ws="none",
        log_level="warning",
        log_config=None,
        access_log=False,
        server_header=False,
    )
    return _Server(config)


class _Server(uvicorn.Server):
    """Stops on a signal or when an engine fails, and answers 503 while it drains."""

    _hurried = False

    @property
    def _catalog(self) -> Catalog:
        assert isinstance(self.config.app, FastAPI)
        catalog: Catalog = self.config.app.state.catalog
        return catalog

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this does not raise the signal again, so the exit status is 0."""
        self._hurried = self.should_exit
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._catalog.failed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        catalog = self._catalog
        seconds = catalog.settings.drain_seconds
        if catalog.failed:
            seconds = 0
            await asyncio.sleep(LAST_WORDS_SECONDS)  # in which /health shows it
        else:
            logger.info("Stopping within %g seconds. A second signal ends requests now", seconds)
        deadline = asyncio.create_task(self._hang_up_after(seconds))
        await catalog.jobs.drain()
        await super().shutdown(sockets)
        deadline.cancel()

    async def _hang_up_after(self, seconds: float) -> None:
        """The drain's deadline, for jobs and for clients that are slow to read."""
        clock = asyncio.get_running_loop().time
        end = clock() + seconds
        while clock() < end and not self._hurried:
            await asyncio.sleep(0.1)  # a signal handler can only set a flag
        self._catalog.jobs.end_all()
        await asyncio.sleep(LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
