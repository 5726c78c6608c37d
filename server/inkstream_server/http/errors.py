"""Every failure as an `HttpError`, in the status and shape that the route's dialect gives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from inkstream.errors import (
    ContextLengthError,
    EngineError,
    LogitsError,
    QueueFullError,
    RequestError,
    UnsupportedFieldError,
)
from inkstream_server.http.paths import route_path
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


class UnknownFieldError(RequestError):
    """A body has a field that no known API defines."""


CODES: dict[type[RequestError], str] = {
    ContextLengthError: "context_length_exceeded",
    UnknownFieldError: "unknown_parameter",
    UnsupportedFieldError: "unsupported_parameter",
}


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = printable(message)
        self.param = param and printable(param)
        self.headers = headers
        self.code = code


def printable(text: str) -> str:
    """A client's JSON can hold lone surrogates, which no encoder takes."""
    return text.encode(errors="backslashreplace").decode()


def try_again(message: str) -> HttpError:
    return HttpError(429, message, headers={"Retry-After": "1"}, code="rate_limit_exceeded")


class ErrorDetail(BaseModel):
    type: str
    message: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def error_body(error: HttpError) -> object:
    """Inkstream's own shape, which is OpenAI's too."""
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    detail = {"type": kind, "message": error.message, "param": error.param, "code": error.code}
    return {"error": detail}


@dataclass(frozen=True)
class Dialect:
    """How the routes under a path report errors, those raised before routing included."""

    prefix: str
    invalid_status: int
    error_body: Callable[[HttpError], object] = error_body


NATIVE = Dialect("/", 422)


def dialect_of(scope: Scope) -> Dialect:
    """The app's dialect with the longest prefix of the request's path."""
    path = route_path(scope)
    matching = (each for each in scope["app"].state.dialects if path.startswith(each.prefix))
    return max(matching, key=lambda dialect: len(dialect.prefix), default=NATIVE)


def spell_params(request: Request, names: Mapping[str, str]) -> None:
    """From now on, an error's `param` is the client's own name for that option or argument."""
    request.state.spelling = names


def as_http_error(error: BaseException, scope: Scope) -> HttpError:
    match error:
        case HttpError():
            return error
        case RequestError(param=param):
            param = scope["state"].get("spelling", {}).get(param, param)
            status = dialect_of(scope).invalid_status
            return HttpError(status, str(error), param, code=CODES.get(type(error)))
        case RequestValidationError():
            return as_http_error(first_problem(error.errors(), skip=1), scope)
        case HTTPException(status_code=400):  # what FastAPI makes of a body that it cannot parse
            problem = RequestError(f"the body is not valid JSON: {error.__cause__}")
            return as_http_error(problem, scope)
        case HTTPException(status_code=404):
            routes = ", ".join(scope["app"].state.route_names)
            return HttpError(404, f"there is no such route. These exist: {routes}")
        case HTTPException():
            return HttpError(error.status_code, error.detail, headers=error.headers)
        case QueueFullError():
            return try_again(str(error))
        case LogitsError():  # OpenAI's and Anthropic's clients would otherwise retry a 500
            return HttpError(500, str(error), headers={"X-Should-Retry": "false"})
        case EngineError():
            return HttpError(503, str(error))
        case ClientDisconnect():
            return HttpError(CLIENT_GONE, "the client has disconnected")
    return HttpError(500, "the server has failed: see its log")


def error_response(error: BaseException, scope: Scope) -> JsonResponse:
    error = as_http_error(error, scope)
    return JsonResponse(dialect_of(scope).error_body(error), error.status, error.headers)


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
        return error_response(error, request.scope)

    # Any other error is a bug, which `RequestLog` reports.
    ours = HttpError, RequestError, QueueFullError, EngineError
    for kind in (*ours, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, respond)
