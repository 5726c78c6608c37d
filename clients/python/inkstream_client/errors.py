"""The exception tree, and how each kind of failure finds its place in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx


class InkstreamError(Exception):
    """The root of the tree. Where the server gave a message, `str(error)` is that message."""

    status: int | None = None
    """The HTTP status of a refusal."""
    param: str | None = None
    """The option at fault."""
    retry_after: int | None = None
    """How many seconds the server asked the client to wait."""


class InvalidRequestError(InkstreamError):
    """The prompt or an option is refused."""


class AccessError(InkstreamError):
    """The API key is missing or wrong."""


class QueueFullError(InkstreamError):
    """The server has no room for another request."""


class ServerError(InkstreamError):
    """The server has failed, or its answer is not Inkstream's."""


class UnavailableError(ServerError):
    """The server is shutting down, or its engine has stopped."""


class NetworkError(InkstreamError):
    """The server cannot be reached, or the connection was lost."""


class TimedOutError(NetworkError):
    """The server was silent for longer than the client's `timeout`."""


class StreamCutError(NetworkError):
    """A stream broke off, so its text is incomplete."""


_BY_STATUS = {
    400: InvalidRequestError,
    401: AccessError,
    403: AccessError,
    413: InvalidRequestError,
    422: InvalidRequestError,
    429: QueueFullError,
    503: UnavailableError,
}
_BY_EVENT_TYPE = {
    "invalid_request_error": InvalidRequestError,
    "unavailable_error": UnavailableError,
}
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)
"""What reading an answer raises if it is not JSON of the expected shape."""


def from_response(response: httpx.Response) -> InkstreamError:
    error = _BY_STATUS.get(response.status_code, ServerError)
    try:
        data = response.json()
        if data["error"].get("code") == "model_not_found":  # any other 404 means a wrong URL
            error = InvalidRequestError
        refusal = _described(error, data)
    except MALFORMED:  # a proxy's own error page
        refusal = error(f"the server answered {response.status_code} {response.reason_phrase}")
    refusal.status = response.status_code
    if (seconds := response.headers.get("retry-after", "")).isdecimal():
        refusal.retry_after = int(seconds)
    return refusal


def from_event(data: Any) -> InkstreamError:
    return _described(_BY_EVENT_TYPE.get(data["error"]["type"], ServerError), data)


def from_malformed() -> InkstreamError:
    return ServerError("the answer is not what an Inkstream server sends. Check the URL")


@contextmanager
def network_errors(lost: type[NetworkError] = NetworkError) -> Iterator[None]:
    """Turn httpx's exceptions into ours."""
    try:
        yield
    except httpx.RequestError as error:
        address = error.request.url.netloc.decode()
        cause = str(error) or type(error).__name__
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            raise NetworkError(f"cannot connect to {address}: {cause}") from error
        if isinstance(error, httpx.TimeoutException):
            raise TimedOutError(f"{address} was silent for longer than the timeout") from error
        raise lost(f"the connection to {address} was lost: {cause}") from error


def _described(kind: type[InkstreamError], data: Any) -> InkstreamError:
    error = kind(data["error"]["message"])
    error.param = data["error"]["param"]
    return error
