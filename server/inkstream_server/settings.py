"""What an operator decides about the HTTP side, and the limits that are fixed."""

import json
import os
import re
from collections.abc import Iterable
from ipaddress import ip_address
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)

from inkstream.errors import InkstreamError
from inkstream.options import GenerateOptions

MAX_HEAD_BYTES = 64 * 2**10
"""Of the request line and the headers."""
MAX_BODY_BYTES = 4 * 2**20
MAX_REQUEST_BYTES = 256 * 2**20
"""The memory that one request may hold: its parsed body, its prompts and its answer."""
MAX_HELD_BYTES = 512 * 2**20
"""The same, for all requests together."""
SMALL_REQUEST_BYTES = 512 * 2**10
"""A request that holds no more than this is never refused for its memory."""
MAX_JSON_DEPTH = 64
MAX_JSON_MEMBERS = 65_536
"""Lists, objects and keys in one body, taken together."""
MAX_JSON_VALUES = 2**20
"""In all the lists and objects of one body."""
MAX_SEQUENCES = 256
"""In one request."""
MAX_EMBEDDED_TEXTS = 2048
"""In one request, as at OpenAI."""
MAX_QUEUE = 256
"""The default `max_queue` of a server. The library sets no bound."""
SHORTEST_LISTED_KEY = 16
CLIENT_TIMEOUT_SECONDS = 30.0
"""To send the headers, to send the body, and to go without reading an answer."""
HEARTBEAT_SECONDS = 10.0
"""The longest that a stream is silent."""


def _parse_origin(given: str) -> str:
    """As a browser spells it. Anything else would be accepted and then never match."""
    origin = given.lower().rstrip("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/?#*\s]+", origin):
        raise ValueError(f"{given!r} is not an origin. Write it as https://example.com, or as *")
    return origin


def _parse_assignments(given: object) -> object:
    """A list of OPTION=VALUE as a dict. A value is JSON, or else the text itself."""
    if not isinstance(given, list | tuple):
        return given
    options = {}
    for assignment in given:
        name, equals, value = str(assignment).partition("=")
        if not equals:
            raise ValueError(f"{name!r} has no value. Write OPTION=VALUE, as in temperature=0.7")
        try:
            options[name] = json.loads(value)
        except ValueError:
            options[name] = value
    return options


class AppSettings(BaseModel):
    """What applies wherever the app runs, be it under `inkstream serve` or Ray."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    defaults: Annotated[dict[str, Any], BeforeValidator(_parse_assignments)] = {}
    """OPTION=VALUE, such as temperature=0.7, for requests that leave that option out."""
    cors_origins: tuple[Annotated[str, AfterValidator(_parse_origin)], ...] = ()
    """Allow web pages from here."""
    prefix_cache: Literal["auto", "on", "off"] = "auto"
    """auto: within each API key, or on loopback."""
    drain_seconds: float = Field(default=30, ge=0)
    """How long requests may go on after SIGTERM."""

    @field_validator("defaults")
    @classmethod
    def _check_defaults(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        for name in defaults:
            if name not in GenerateOptions.model_fields:
                known = ", ".join(GenerateOptions.model_fields)
                raise ValueError(f"{name!r} is not an option. These are: {known}")
        try:
            GenerateOptions(**defaults)
        except ValidationError as error:
            problem = error.errors()[0]
            message = problem["msg"].removeprefix("Value error, ")
            raise ValueError(": ".join([*map(str, problem["loc"][:1]), message])) from None
        return defaults


class Settings(AppSettings):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """0 picks a free one."""
    api_keys: tuple[str, ...] = Field(default=(), repr=False)
    """Require this key. Or set INKSTREAM_API_KEY."""
    keep_alive_seconds: int = Field(default=75, ge=1)
    """How long an idle connection stays open. Keep it above a load balancer's own."""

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


def is_folder(text: str) -> bool:
    return os.path.isdir(os.path.expanduser(text))  # noqa: PTH111, PTH112  # these never raise


def parse_models(entries: Iterable[str]) -> dict[str, str]:
    """Each [NAME=]MODEL by its name. A folder that exists is whole, even if it has an = in it."""
    sources: dict[str, str] = {}
    for entry in entries:
        name = source = entry
        if "=" in entry and not is_folder(entry):
            name, source = entry.split("=", 1)
        if not (name and source):
            raise InkstreamError(f"{entry!r} is incomplete. Write MODEL, or NAME=MODEL")
        if name in sources:
            raise InkstreamError(f"two models are named {name!r}. Name each one, as in NAME=MODEL")
        sources[name] = source
    return sources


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
