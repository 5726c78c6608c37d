"""Who may use the server: the API key, and the origin of a web page."""

import hashlib
import hmac
from collections.abc import Container
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from inkstream_server.http.errors import HttpError, error_response
from inkstream_server.http.paths import route_path
from inkstream_server.settings import Settings

OPEN_PATHS = ("/health",)


class Access:
    """Refuses a request before its body is read, or sets `scope["user"]` to name its key."""

    def __init__(self, app: ASGIApp, settings: Settings, static_files: Container[str]) -> None:
        self._static_files = static_files
        self._app = app
        self._origins = settings.cors_origins
        self._keys = [_fingerprint(key.encode()) for key in settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._reads_static_file(scope):
            headers = Headers(scope=scope)
            try:
                self._check_origin(headers)
                is_open = route_path(scope) in OPEN_PATHS
                scope["user"] = "" if is_open else self._identify(headers)
            except HttpError as error:
                return await error_response(error, scope)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _reads_static_file(self, scope: Scope) -> bool:
        """They hold no secret, and must load before a page can ask for a key or show a refusal."""
        path = route_path(scope) or "/"  # a prefix alone is redirected there
        return scope["method"] in ("GET", "HEAD") and path in self._static_files

    def _identify(self, headers: Headers) -> str:
        if not self._keys:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        keys = [key.strip() for key in (bearer, headers.get("x-api-key", "")) if key]
        for key in keys:
            offered = _fingerprint(key.encode("latin-1"))
            if sum(hmac.compare_digest(offered, known) for known in self._keys):
                return offered
        problem = "the API key is wrong" if keys else "this server needs an API key"
        raise HttpError(
            401,
            f"{problem}. Send the header 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'",
            headers={"WWW-Authenticate": "Bearer"},
            code="invalid_api_key",
        )

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return
        own = origin.partition("://")[2] == headers.get("host")
        # Any site can point its own name at this machine, so a name alone proves nothing.
        if not (own and (self._keys or _needs_no_dns(origin))):
            raise HttpError(403, "pages from this origin are not allowed. See --cors-origin")


def _fingerprint(key: bytes) -> str:
    """Of one length for every key, so that comparing takes one time."""
    return hashlib.sha256(key).hexdigest()


def _needs_no_dns(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        return host == "localhost" or bool(ip_address(host))
    except ValueError:
        return False
