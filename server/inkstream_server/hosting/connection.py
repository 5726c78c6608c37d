"""One HTTP/1.1 connection: uvicorn's, with the limits that it lacks."""

import asyncio
import socket
import sys
from typing import Any

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from inkstream_server.hosting.lobby import Lobby
from inkstream_server.http.errors import HttpError, error_body
from inkstream_server.http.wire import JsonResponse
from inkstream_server.settings import CLIENT_TIMEOUT_SECONDS, MAX_HEAD_BYTES

MAX_PIPELINED = 16
"""With more requests than this unanswered, a connection is not read any further."""


class Connection(HttpToolsProtocol):
    """Bounds the size and time of headers, and how long a client may go without reading."""

    def __init__(self, lobby: Lobby, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._lobby = lobby

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._room = MAX_HEAD_BYTES  # for whatever is not body, be it headers or trailers
        self._unanswered: list[RequestResponseCycle] = []
        self._receiving = True  # whether a request is due, or has begun and is not yet whole
        self._lobby.make_room(len(self.connections))
        self._wait_for_client()
        if sys.platform == "linux":
            # Only the kernel can tell whether a client reads, as its buffers hold megabytes.
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * CLIENT_TIMEOUT_SECONDS)
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._lobby.leave(self.transport)
        for cycle in self._unanswered:  # of pipelined requests, uvicorn tells only the newest
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            self._piece, data = data[: self._room], data[self._room :]
            self._room -= len(self._piece)
            super().data_received(self._piece)
            if not self._room:
                self._refuse(431, f"the headers exceed the limit of {MAX_HEAD_BYTES} bytes")

    def _unsupported_upgrade_warning(self) -> None:
        """Read the request again without its offer to upgrade, at which httptools drops the body.

        Java's client and `curl --http2` make that offer with every request.
        """
        upgrade = sys.exception()
        assert isinstance(upgrade, HttpParserUpgrade)
        method = self.parser.get_method()
        if method == b"CONNECT":
            return self._refuse(405, "this server is no proxy")
        headers = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        head = b"%s %s HTTP/1.1\r\n%s\r\n" % (method, self.url, b"".join(headers))
        self.parser = HttpRequestParser(self)
        return self.data_received(head + self._piece[upgrade.args[0] :])

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._receiving:
            self._receiving = True
            self._wait_for_client()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self._receiving = False
            self._wait_for_client()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            self._room = MAX_HEAD_BYTES * 2  # for the head once more, and what came with it
            return
        super().on_headers_complete()
        self._lobby.leave(self.transport)
        self._room = MAX_HEAD_BYTES
        self._unanswered.append(self.cycle)
        if 1 < len(self._unanswered) <= MAX_PIPELINED:
            self.flow.resume_reading()  # or a disconnect would go unnoticed

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._room = MAX_HEAD_BYTES

    def on_response_complete(self) -> None:
        del self._unanswered[0]
        self._wait_for_client()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP")

    def shutdown(self) -> None:
        super().shutdown()
        if self._unanswered and self._unanswered[0].more_body:
            self.transport.close()  # the rest of its body would only earn it a refusal

    def _wait_for_client(self) -> None:
        """With nothing to answer, time the request that is arriving, or else the silence."""
        if not (self._unanswered or self.transport.is_closing()):
            seconds = CLIENT_TIMEOUT_SECONDS if self._receiving else self.timeout_keep_alive
            self._lobby.enter(self.transport, seconds)

    def _refuse(self, status: int, message: str) -> None:
        """Answer what never became a request, unless that would cut into another answer."""
        answering = self._unanswered and self._unanswered[0].response_started
        if not (answering or self.transport.is_closing()):
            body = error_body(HttpError(status, message))
            response = JsonResponse(body, status, {"Connection": "close"})
            headers = [b"%s: %s\r\n" % header for header in response.raw_headers]
            self.transport.write(b"".join([STATUS_LINE[status], *headers, b"\r\n", response.body]))
        self.transport.close()
