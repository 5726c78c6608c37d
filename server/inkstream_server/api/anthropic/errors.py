"""Errors in Anthropic's shape."""

from typing import Literal

from pydantic import BaseModel

from inkstream_server.http.errors import ERROR_TYPES, HttpError

_TYPES = ERROR_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class MessagesErrorDetail(BaseModel):
    type: str
    message: str


class MessagesError(BaseModel):
    type: Literal["error"]
    error: MessagesErrorDetail


def error_body(error: HttpError) -> object:
    """The shape has no place for the field at fault, so the message names it."""
    message = error.message
    if error.param and error.param not in message:
        message = f"{error.param}: {message}"
    kind = _TYPES.get(error.status, "invalid_request_error")
    detail: dict[str, object] = {"type": kind, "message": message}
    if error.param == "thread":  # the SDK's tool runner asks for one, and on this code goes without
        detail["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": detail}
