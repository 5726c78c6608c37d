"""Gives each request an id and one log line, and keeps unexpected errors from the host's log.

Nothing that a client wrote is logged, except an id of plain characters: no body, query, key or
unknown path, and no error message, which might quote them.
"""

import logging
import re
import secrets
import time
from collections.abc import Awaitable, Sequence
from urllib.parse import quote

from fastapi.routing import RouteContext
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inkstream.engine.faults import trace_of
from inkstream_server.http.errors import CLIENT_GONE, HttpError, as_http_error, error_response
from inkstream_server.http.paths import route_path

logger = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
_PLAIN_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")


class RequestLog:
    def __init__(self, app: ASGIApp, routes: Sequence[RouteContext]) -> None:
        self._app = app
        self._routes = {str(route.path_format): route.path_regex for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.monotonic(), 0
        offered = Headers(scope=scope).get(ID_HEADER, "")
        name = offered if _PLAIN_ID.fullmatch(offered) else secrets.token_hex(8)
        scope["state"] = {**scope.get("state", {}), "id": name}

        def send_with_id(message: Message) -> Awaitable[None]:  # a coroutine would cost each token
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], (ID_HEADER.encode(), name.encode())]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            note_failure(scope, error)
            if not status:
                await error_response(error, scope)(scope, receive, send_with_id)
        finally:
            _record(scope, self._route_of(scope), status or CLIENT_GONE, time.monotonic() - began)

    def _route_of(self, scope: Scope) -> str:
        """The path as the app declares it. A refused request never reaches the router."""
        path = route_path(scope)
        return next((name for name, regex in self._routes.items() if regex.match(path)), "-")


def note_failure(scope: Scope, error: Exception) -> HttpError:
    """The request is logged with this error's status, even if its stream has begun with 200."""
    state, failure = scope["state"], as_http_error(error, scope)
    state["status"] = failure.status
    if failure.status == 500:
        logger.error("Request %s has failed\n%s", state["id"], trace_of(error))
    return failure


def _record(scope: Scope, route: str, status: int, seconds: float) -> None:
    state = scope["state"]
    status = state.get("status", status)
    model = state.get("model", "")  # set where one of several has been chosen
    scope["app"].state.catalog.metrics.count_response(route, status, model)
    fields = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "id": state["id"],
        "client": quote((scope.get("client") or "-")[0][:64], safe=":"),  # a proxy may have set it
        "method": scope["method"],
        "route": route,
        "status": status,
        "ms": round(1000 * seconds),
    }
    if model:
        fields["model"] = quote(model, safe="/:@")
    if job := state.pop("job", None):
        fields |= job.summary()
    logger.info(" ".join(f"{name}={value}" for name, value in fields.items()))
