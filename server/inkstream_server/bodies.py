"""Reads request bodies within their limit, and has FastAPI take each one as JSON."""

from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inkstream.errors import RequestError
from inkstream_server.errors import LONGEST_QUOTED_NAME, HttpError
from inkstream_server.settings import MAX_BODY_BYTES

Text = Annotated[str, Tag("<str>")]
Ids = Annotated[list[int], Field(fail_fast=True), Tag("<list>")]


def shape_of(value: object) -> str:
    """The tag that picks one member of a union, so that an error speaks of that member alone."""
    return f"<{type(value).__name__}>"


TextOrIds = Annotated[
    Text | Ids,
    Discriminator(
        shape_of,
        custom_error_type="prompt_type",
        custom_error_message="Input should be text or a list of token ids",
    ),
]


class Body(BaseModel):
    """A request body with strict types, which refuses an unknown field by name."""

    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name in data if isinstance(data, dict) else ():
            if name not in known:
                name = name[:LONGEST_QUOTED_NAME].encode(errors="backslashreplace").decode()
                nearest = get_close_matches(name, known, n=1, cutoff=0)[0]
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
