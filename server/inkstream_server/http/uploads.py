"""Reads request bodies within their limits, and has FastAPI take each one as JSON."""

import asyncio

import numpy as np
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inkstream.errors import RequestError
from inkstream_server.http.errors import HttpError, as_http_error, try_again
from inkstream_server.settings import (
    CLIENT_TIMEOUT_SECONDS,
    MAX_BODY_BYTES,
    MAX_HELD_BYTES,
    MAX_JSON_DEPTH,
    MAX_JSON_MEMBERS,
    MAX_JSON_VALUES,
    SMALL_BODY_BYTES,
)

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},:'))
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")


class JsonUploads:
    """Whatever its Content-Type says: plain `curl -d` calls its JSON a form."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held: dict[Request, int] = {}  # the size of each large body, until it is answered

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        request = Request(scope, receive)
        try:
            unread = [await self._read(request)]
            _check_shape(unread[0])
        except (HttpError, RequestError, ClientDisconnect) as error:
            await as_http_error(error, scope["path"]).response()(scope, receive, send)
        else:
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._app(scope, replay, send)
        finally:
            self._held.pop(request, None)

    async def _read(self, request: Request) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._hold(request, len(body))
        except TimeoutError:
            message = f"the body has not arrived within {CLIENT_TIMEOUT_SECONDS:g} seconds"
            raise HttpError(408, message, headers={"Connection": "close"}) from None
        return bytes(body)

    def _hold(self, request: Request, size: int) -> None:
        """Small bodies always pass, so that a crowd of large ones cannot shut everyone out."""
        _check_size(size)
        if size > SMALL_BODY_BYTES:
            self._held[request] = size
            if sum(self._held.values()) > MAX_HELD_BYTES:
                raise try_again("the server holds too many large requests. Try again shortly")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


def _check_shape(body: bytes) -> None:
    """By its punctuation alone, since parsing millions of lists would pause every stream."""
    if b"\0" in body:  # as in UTF-16, which Python's parser would take, with other punctuation
        raise RequestError("the body is not valid JSON: it must be in UTF-8")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_BRACES_AS_BRACKETS, _NOT_PUNCTUATION), np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes()
    # Sound JSON that has more brackets than this breaks the next limit.
    brackets = np.frombuffer(outside.translate(None, b'",:')[: 2 * MAX_JSON_MEMBERS], np.uint8)
    if np.where(brackets == ord("["), 1, -1).cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise RequestError(f"the body is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    if outside.count(b"[") + outside.count(b":") > MAX_JSON_MEMBERS:
        raise RequestError(
            f"the body has more than the limit of {MAX_JSON_MEMBERS} lists, objects and keys"
        )
    if outside.count(b",") >= MAX_JSON_VALUES:
        raise RequestError(f"the body has more than the limit of {MAX_JSON_VALUES} values")
