"""JSON and server-sent events, as they go over the wire."""

import json
import re

import msgspec
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

LONGEST_WRITE = 64 * 2**10
"""More than this goes out in pieces, so that a slow reader's share stays with its request."""

_encode = msgspec.json.Encoder().encode
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")


def encode(value: object) -> bytes:
    """JSON in pure ASCII, since common clients split lines on U+2028."""
    data = _encode(value)
    return data if data.isascii() else _NOT_ASCII.sub(_escape, data)


def _escape(characters: re.Match[bytes]) -> bytes:
    return json.dumps(characters[0].decode())[1:-1].encode()


def to_json(value: object) -> str:
    return encode(value).decode()


def event(data: object, name: bytes = b"") -> bytes:
    """One server-sent event, with `data` as JSON."""
    if name:
        return b"event: %b\ndata: %b\n\n" % (name, encode(data))
    return b"data: %b\n\n" % encode(data)


def body_part(data: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


class JsonResponse(Response):
    media_type = "application/json"
    body: bytes

    def render(self, content: object) -> bytes:
        return encode(content)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers = self.status_code, self.raw_headers
        await send({"type": "http.response.start", "status": status, "headers": headers})
        for start in range(0, len(self.body), LONGEST_WRITE):
            end = start + LONGEST_WRITE
            await send(body_part(self.body[start:end], end < len(self.body)))
