"""What an operator decides about the HTTP side, and the limits that are fixed."""

from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal

MAX_BODY_BYTES = 4 * 2**20
MAX_RECOMPUTED_TOKENS = 524_288
"""For a request that slides its window or turns the cache off."""

PrefixCache = Literal["auto", "on", "off"]


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    api_keys: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    prefix_cache: PrefixCache = "auto"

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
