"""Reads request bodies within their limit, and has FastAPI take each one as JSON."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inkstream.errors import RequestError
from inkstream_server.errors import HttpError
from inkstream_server.settings import MAX_BODY_BYTES

LONGEST_QUOTED_NAME = 64


class Body(BaseModel):
    """A request body with strict types, which refuses an unknown field by name."""

    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        for name in data if isinstance(data, dict) else ():
            if name not in cls.model_fields:
                name = name[:LONGEST_QUOTED_NAME].encode(errors="backslashreplace").decode()
                nearest = get_close_matches(name, cls.model_fields, n=1, cutoff=0)[0]
                raise RequestError(f"unknown field {name!r}: did you mean {nearest!r}?", name)
        return data


class JsonBodies:
    """Whatever its Content-Type says: plain `curl -d` calls its JSON a form."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        try:
            unread = [await _read(Request(scope, receive))]
        except HttpError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        MutableHeaders(scope=scope)["content-type"] = "application/json"
        return await self._app(scope, replay, send)


async def _read(request: Request) -> bytes:
    too_large = HttpError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
