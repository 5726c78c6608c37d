"""An HTTP client that only notes when bytes arrive, so that it leaves the cores to the server."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from httptools import HttpParserError, HttpResponseParser

from inkstream.errors import InkstreamError

TIMEOUT_SECONDS = 600


@dataclass
class Reply:
    sent_at: float
    status: int = 0
    chunks: list[tuple[float, bytes]] = field(default_factory=list)
    """Each piece of the body, with the time at which it came."""


class _Exchange(asyncio.Protocol):
    def __init__(self) -> None:
        self.reply = Reply(time.perf_counter())
        self.ended = asyncio.Event()
        self._parser = HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except HttpParserError:
            self.ended.set()

    def on_body(self, body: bytes) -> None:
        self.reply.chunks.append((time.perf_counter(), body))

    def on_headers_complete(self) -> None:
        self.reply.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        self.ended.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()


async def post(url: str, payload: object, api_key: str | None) -> Reply:
    body, exchange = json.dumps(payload).encode(), _Exchange()
    try:
        target = urlsplit(url)
        if target.scheme not in ("http", "https"):
            raise ValueError("it does not begin with http:// or https://")
        secure = target.scheme == "https"
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: exchange,
            target.hostname or "",
            target.port or (443 if secure else 80),
            ssl=secure or None,
        )
    except (OSError, ValueError) as error:
        raise InkstreamError(f"cannot connect to {url}: {error}. Check the URL") from error
    head = [
        f"POST {target.path} HTTP/1.1",
        f"Host: {target.netloc}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        *([f"Authorization: Bearer {api_key}"] if api_key else []),
    ]
    try:
        transport.write("\r\n".join([*head, "", ""]).encode() + body)
        await asyncio.wait_for(exchange.ended.wait(), TIMEOUT_SECONDS)
    except TimeoutError:
        raise InkstreamError(f"{url} did not finish in {TIMEOUT_SECONDS} seconds") from None
    finally:
        transport.close()
    return exchange.reply
