"""What an operator decides about the HTTP side, and the limits that are fixed."""

import os
import re
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal

from inkstream.errors import InkstreamError

MAX_HEAD_BYTES = 64 * 2**10
"""Of the request line and the headers."""
MAX_BODY_BYTES = 4 * 2**20
SMALL_BODY_BYTES = 64 * 2**10
MAX_HELD_BYTES = 256 * 2**20
"""Of all the bodies in hand that are not small."""
MAX_JSON_DEPTH = 64
MAX_JSON_MEMBERS = 65_536
"""Lists, objects and keys in one body, taken together."""
MAX_JSON_VALUES = 2**20
"""In all the lists and objects of one body."""
MAX_SEQUENCES = 256
"""In one request."""
SHORTEST_LISTED_KEY = 16
CLIENT_TIMEOUT_SECONDS = 30.0
"""To send the headers, to send the body, and to go without reading an answer."""
KEEP_ALIVE_SECONDS = 10.0
"""The longest that a stream is silent."""

PrefixCache = Literal["auto", "on", "off"]


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    api_keys: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    prefix_cache: PrefixCache = "auto"
    drain_seconds: float = 30

    @property
    def shares_prefixes(self) -> bool:
        """A cache hit tells a user what was sent before, so strangers must not share a cache."""
        if self.prefix_cache == "auto":
            return bool(self.api_keys) or _is_loopback(self.host)
        return self.prefix_cache == "on"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_keys(flags: list[str] | None = None) -> tuple[str, ...]:
    """The keys of `--api-key`, or else those in the environment."""
    if flags:
        if not all(key.strip() == key != "" for key in flags):
            raise InkstreamError("--api-key is empty or has spaces around it. Give a real key")
        return tuple(flags)
    if (variable := os.environ.get("INKSTREAM_API_KEY")) is None:
        return ()
    if not (keys := variable.split()):  # usually a secret that failed to arrive
        raise InkstreamError("INKSTREAM_API_KEY is empty. Give a real key, or unset it")
    if len(keys) > 1 and min(map(len, keys)) < SHORTEST_LISTED_KEY:  # the words of a passphrase
        raise InkstreamError(
            "spaces in INKSTREAM_API_KEY separate keys. Give one key without spaces, "
            f"or several of at least {SHORTEST_LISTED_KEY} characters"
        )
    return tuple(keys)


def parse_origin(given: str) -> str:
    """As a browser spells it. Anything else would be accepted and then never match."""
    origin = given.lower().rstrip("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/?#*\s]+", origin):
        raise InkstreamError(
            f"--cors-origin {given!r} is not an origin. Write it as https://example.com, or as *"
        )
    return origin
