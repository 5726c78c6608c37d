"""Turns the bytes of a stream of server-sent events into items and a result."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

import httpx

from inkstream_client.errors import (
    MALFORMED,
    InkstreamError,
    NetworkError,
    StreamCutError,
    from_event,
    from_malformed,
    network_errors,
)
from inkstream_client.results import Completion, Token, read_completion, read_token

Item = TypeVar("Item", covariant=True)
Whole = TypeVar("Whole", covariant=True)


class Events(Protocol[Item, Whole]):
    """What one route's events mean."""

    @property
    def result(self) -> Whole | None:
        """The whole answer, after the last event."""

    def read(self, name: bytes, data: str) -> Item | None: ...


class TokenEvents:
    def __init__(self) -> None:
        self.result: Completion | None = None
        self._tokens: list[Token] = []

    def read(self, name: bytes, data: str) -> Token | None:
        if name == b"token":
            self._tokens.append(read_token(json.loads(data)))
            return self._tokens[-1]
        if name == b"done":
            self.result = read_completion(json.loads(data), self._tokens)
        elif name == b"error":
            raise from_event(json.loads(data))
        return None


class EventReader(Generic[Item, Whole]):
    """Lines are split as bytes, because text would also be split at U+2028."""

    def __init__(self, events: Events[Item, Whole]) -> None:
        self._events = events
        self._unfinished_line = bytearray()
        self._name = b""
        self._data: list[bytes] = []

    @property
    def result(self) -> Whole:
        if self._events.result is None:
            raise InkstreamError("a stream has no result until it has been read to its end")
        return self._events.result

    @contextmanager
    def reading(self, response: httpx.Response) -> Iterator[None]:
        """Surrounds the loop that calls `feed`, and fails unless that reached the last event."""
        if response.is_closed:
            raise InkstreamError("the stream is closed: it can be read only once")
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            raise from_malformed()
        try:
            with network_errors(lost=StreamCutError):
                yield
        except NetworkError:
            if self._events.result is None:
                raise
        if self._events.result is None:
            raise StreamCutError("the stream ended before the server had finished")

    def feed(self, chunk: bytes) -> Iterator[Item]:
        """The items that `chunk` completes. It may begin and end anywhere."""
        ended, newline, rest = chunk.rpartition(b"\n")
        lines = []
        if newline:
            lines = b"".join([self._unfinished_line, ended, newline]).splitlines()
            self._unfinished_line.clear()
        self._unfinished_line += rest
        for line in lines:
            field, _, value = line.partition(b":")  # a comment is a field with no name
            if field == b"event":
                self._name = value.strip()
            elif field == b"data":
                self._data.append(value)
            elif not line and (item := self._end_event()):
                yield item

    def _end_event(self) -> Item | None:
        name, data = self._name, b"\n".join(self._data)
        self._name, self._data = b"", []
        try:
            return self._events.read(name, data.decode())
        except MALFORMED as error:
            raise from_malformed() from error
