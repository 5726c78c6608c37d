"""Reads request bodies within their limits, and has FastAPI take each one as JSON."""

import asyncio

import numpy as np
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inkstream.errors import RequestError
from inkstream_server.http.budget import Budget, Lease
from inkstream_server.http.errors import HttpError, error_response
from inkstream_server.settings import (
    CLIENT_TIMEOUT_SECONDS,
    MAX_BODY_BYTES,
    MAX_JSON_DEPTH,
    MAX_JSON_MEMBERS,
    MAX_JSON_VALUES,
    Settings,
)

# What a body takes once it is parsed and validated: for each byte, value, and list, object or key.
_TEXT_BYTES, _VALUE_BYTES, _MEMBER_BYTES = 5, 64, 256

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},:'))
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")


class JsonUploads:
    """Whatever its Content-Type says: plain `curl -d` calls its JSON a form."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._budget = Budget(len(settings.api_keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        with self._budget.lease(scope["user"]) as lease:
            try:
                unread = [await _read(scope, receive, send, lease)]
                lease.hold("body", _parsed_size(unread[0]))
            except (HttpError, RequestError, ClientDisconnect) as error:
                return await error_response(error, scope)(scope, receive, send)
            scope["state"] |= {"lease": lease, "body_size": len(unread[0])}
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            return await self._app(scope, replay, send)


async def _read(scope: Scope, receive: Receive, send: Send, lease: Lease) -> bytes:
    """Starlette's limit covers only this, as it would answer in plain text and slow each event."""
    body = bytearray()

    async def read(scope: Scope, receive: Receive, _: Send) -> None:
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                async for chunk in Request(scope, receive).stream():
                    body.extend(chunk)
                    lease.hold("body", len(body) * _TEXT_BYTES)
        except HTTPException:
            message = f"the body is larger than the limit of {MAX_BODY_BYTES} bytes"
            raise HttpError(413, message) from None
        except TimeoutError:
            message = f"the body has not arrived within {CLIENT_TIMEOUT_SECONDS:g} seconds"
            raise HttpError(408, message, headers={"Connection": "close"}) from None

    await RequestBodyLimitMiddleware(read, MAX_BODY_BYTES)(scope, receive, send)
    return bytes(body)


def _parsed_size(body: bytes) -> int:
    """Check a body's shape by its punctuation, as parsing a huge one would pause every stream."""
    if b"\0" in body:  # as in UTF-16, which Python's parser would take, with other punctuation
        raise RequestError("the body is not valid JSON: it must be in UTF-8")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_BRACES_AS_BRACKETS, _NOT_PUNCTUATION), np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes()
    # Sound JSON that has more brackets than this breaks the next limit.
    brackets = np.frombuffer(outside.translate(None, b'",:')[: 2 * MAX_JSON_MEMBERS], np.uint8)
    if np.where(brackets == ord("["), 1, -1).cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise RequestError(f"the body is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    if (members := outside.count(b"[") + outside.count(b":")) > MAX_JSON_MEMBERS:
        raise RequestError(
            f"the body has more than the limit of {MAX_JSON_MEMBERS} lists, objects and keys"
        )
    if (values := outside.count(b",")) >= MAX_JSON_VALUES:
        raise RequestError(f"the body has more than the limit of {MAX_JSON_VALUES} values")
    return len(body) * _TEXT_BYTES + values * _VALUE_BYTES + members * _MEMBER_BYTES
