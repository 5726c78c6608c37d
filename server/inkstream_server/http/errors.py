"""Every failure as `{"error": {"type", "message", "param"}}`, with the right status."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from inkstream.errors import EngineError, QueueFullError, RequestError
from inkstream_server.http.wire import JsonResponse

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
CLIENT_GONE = 499  # never sent, as nobody is left to read it
LONGEST_QUOTED_NAME = 64


class ErrorDetail(BaseModel):
    type: str
    message: str
    param: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"type": kind, "message": message, "param": param}}

    def response(self) -> JsonResponse:
        return JsonResponse(self.body, self.status, self.headers)


def try_again(message: str) -> HttpError:
    return HttpError(429, message, headers={"Retry-After": "1"})


def as_http_error(error: BaseException, path: str = "") -> HttpError:
    invalid = 400 if path.startswith("/v1/") else 422  # as OpenAI's clients expect
    match error:
        case HttpError():
            return error
        case RequestError():
            return HttpError(invalid, str(error), error.param)
        case RequestValidationError():
            return as_http_error(first_problem(error.errors(), skip=1), path)
        case HTTPException(status_code=400):  # what FastAPI makes of a body that it cannot parse
            return HttpError(invalid, f"the body is not valid JSON: {error.__cause__}")
        case HTTPException():
            return HttpError(error.status_code, error.detail, headers=error.headers)
        case QueueFullError():
            return try_again(str(error))
        case EngineError():
            return HttpError(503, str(error))
        case ClientDisconnect():
            return HttpError(CLIENT_GONE, "the client has disconnected")
    return HttpError(500, "the server has failed: see its log")


def first_problem(problems: Sequence[Any], skip: int = 0) -> RequestError:
    """Pydantic's first complaint, without the value: that may be huge, private or unprintable."""
    problem = problems[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return cause
    if problem["type"] == "json_invalid":
        return RequestError(f"the body is not valid JSON: {cause} (character {problem['loc'][1]})")
    if not (place := problem["loc"][skip:]):
        return RequestError("the body must be a JSON object")
    path = "".join(map(_step_into, place[1:]))
    return RequestError(f"{place[0]}{path}: {problem['msg']}", str(place[0]))


def _step_into(part: str | int) -> str:
    """What is neither an index nor a name is a union's tag, or a key that the client made up."""
    if isinstance(part, int):
        return f"[{part}]"
    return f".{part[:LONGEST_QUOTED_NAME]}" if part.isidentifier() else ""


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JsonResponse:
        return as_http_error(error, request.scope["path"]).response()

    # Any other error is a bug, which `RequestLog` reports.
    ours = HttpError, RequestError, QueueFullError, EngineError
    for kind in (*ours, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, respond)
