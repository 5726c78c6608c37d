"""The client for asyncio. Cancelling a task closes its connection, which stops the server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Self, Unpack

import httpx

from inkstream_client import calls, errors
from inkstream_client.calls import Call, Result
from inkstream_client.events import EventReader
from inkstream_client.options import GenerateOptions, Prompt
from inkstream_client.results import Completion, Info, Token
from inkstream_client.retries import Retries


class AsyncStream:
    """A `Stream` for `async with` and `async for`."""

    def __init__(self, send: Callable[[], Awaitable[httpx.Response]]) -> None:
        self._send = send
        self._response: httpx.Response | None = None
        self._reader = EventReader()

    @property
    def result(self) -> Completion:
        """The whole answer, once the loop has run to its end."""
        return self._reader.result

    async def __aiter__(self) -> AsyncIterator[Token]:
        async with aclosing(await self._open()) as response:
            with self._reader.reading(response):
                async for chunk in response.aiter_bytes():
                    for token in self._reader.feed(chunk):
                        yield token

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await (await self._open()).aclose()

    async def _open(self) -> httpx.Response:
        self._response = self._response or await self._send()
        return self._response


class AsyncClient:
    """Has the arguments and the methods of `Client`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        max_retries: int = 3,
    ) -> None:
        self._http = calls.connect(httpx.AsyncClient, url, api_key, timeout)
        self._max_retries = max_retries

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Continue a text or a list of token ids, and return the whole answer."""
        return await self._call(calls.generate(prompt, options, stream=False))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream:
        """The same, token by token. The request is sent when the block or the loop is entered."""
        request = calls.generate(prompt, options, stream=True).request(self._http)
        return AsyncStream(lambda: self._send(request, self._max_retries, stream=True))

    async def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that the model sees for a prompt."""
        return await self._call(calls.tokenize(text, add_special_tokens))

    async def detokenize(self, tokens: list[int]) -> str:
        """The text that some ids stand for."""
        return await self._call(calls.detokenize(tokens))

    async def info(self) -> Info:
        """The server's model, device and limits."""
        return await self._call(calls.INFO)

    async def health(self) -> bool:
        """Whether the server can be reached and can take requests. Never retried."""
        try:
            return calls.HEALTH.result(await self._send(calls.HEALTH.request(self._http), 0))
        except (errors.NetworkError, errors.UnavailableError):
            return False

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _call(self, call: Call[Result]) -> Result:
        return call.result(await self._send(call.request(self._http), self._max_retries))

    async def _send(
        self, request: httpx.Request, max_retries: int, stream: bool = False
    ) -> httpx.Response:
        retries = Retries(max_retries)
        while True:
            try:
                with errors.network_errors():
                    response = await self._http.send(request, stream=stream)
                    if response.is_success:
                        return response
                    await response.aread()
                raise errors.from_response(response)
            except errors.InkstreamError as error:
                pause = retries.pause_or_raise(error)
            await asyncio.sleep(pause)
