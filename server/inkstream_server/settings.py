"""What an operator decides about the HTTP side, and the limits that are fixed."""

from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal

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
MAX_RECOMPUTED_TOKENS = 524_288
"""For a request that slides its window or turns the cache off."""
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
