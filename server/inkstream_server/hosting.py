"""Puts the app on a socket, with uvicorn. Nothing else knows of uvicorn or of signals."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from inkstream.errors import InkstreamError
from inkstream_server.errors import HttpError
from inkstream_server.service import Service
from inkstream_server.settings import CLIENT_TIMEOUT_SECONDS, MAX_HEAD_BYTES

logger = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 2.0
"""For clients to read their errors, before the server goes."""
MAX_PIPELINED = 16
"""With more requests than this unanswered, a connection is not read any further."""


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
        http=_Connection,
        ws="none",
        log_level="warning",
        log_config=None,
        access_log=False,
        server_header=False,
    )
    return _Server(config)


class _Server(uvicorn.Server):
    """Stops on a signal or when the engine fails, and answers 503 while it drains."""

    _hurried = False

    @property
    def _service(self) -> Service:
        assert isinstance(self.config.app, FastAPI)
        service: Service = self.config.app.state.service
        return service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this does not raise the signal again, so the exit status is 0."""
        self._hurried = self.should_exit
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.model.engine.failed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        seconds = service.settings.drain_seconds
        if service.model.engine.failed:
            seconds = 0
            await asyncio.sleep(LAST_WORDS_SECONDS)  # in which /health shows it
        else:
            logger.info("Stopping within %g seconds. A second signal ends requests now", seconds)
        deadline = asyncio.create_task(self._hang_up_after(seconds))
        await service.drain()
        await super().shutdown(sockets)
        deadline.cancel()

    async def _hang_up_after(self, seconds: float) -> None:
        clock = asyncio.get_running_loop().time
        end = clock() + seconds
        while clock() < end and not self._hurried:
            await asyncio.sleep(0.1)  # a signal handler can only set a flag
        self._service.end_jobs()
        await asyncio.sleep(LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _Connection(HttpToolsProtocol):
    """Adds the limits that uvicorn lacks: on the size and time of headers, and on not reading."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._room = MAX_HEAD_BYTES  # for whatever is not body, be it headers or trailers
        self._unanswered: list[RequestResponseCycle] = []
        self._await_head()
        if sys.platform == "linux":
            # Only the kernel can tell whether a client reads, as its buffers hold megabytes.
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * CLIENT_TIMEOUT_SECONDS)
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_timer.cancel()
        for cycle in self._unanswered:  # of pipelined requests, uvicorn tells only the newest
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            piece, data = data[: self._room], data[self._room :]
            self._room -= len(piece)
            super().data_received(piece)
            if not self._room:
                self._refuse(431, f"the headers exceed the limit of {MAX_HEAD_BYTES} bytes")

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head_timer.cancel()
        self._room = MAX_HEAD_BYTES
        self._unanswered.append(self.cycle)
        if 1 < len(self._unanswered) <= MAX_PIPELINED:
            self.flow.resume_reading()  # or a disconnect would go unnoticed

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._room = MAX_HEAD_BYTES

    def on_response_complete(self) -> None:
        del self._unanswered[0]
        if not self._unanswered:
            self._await_head()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP")

    def shutdown(self) -> None:
        super().shutdown()
        if self._unanswered and self._unanswered[0].more_body:
            self.transport.close()  # the rest of its body would only earn it a refusal

    def _await_head(self) -> None:
        self._head_timer = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, self.transport.close)

    def _refuse(self, status: int, message: str) -> None:
        """Answer what never became a request, unless that would cut into another answer."""
        answering = self._unanswered and self._unanswered[0].response_started
        if not (answering or self.transport.is_closing()):
            response = HttpError(status, message, headers={"Connection": "close"}).response()
            headers = [b"%s: %s\r\n" % header for header in response.raw_headers]
            self.transport.write(b"".join([STATUS_LINE[status], *headers, b"\r\n", response.body]))
        self.transport.close()
