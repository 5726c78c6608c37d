"""The client for asyncio. Cancelling a task closes its connection, which stops the server."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from typing import Generic, Self, Unpack

import httpx

from inkstream_client import calls, errors
from inkstream_client.calls import Call, Result
from inkstream_client.chat import ChatChunk, ChatEvents, Reply
from inkstream_client.events import EventReader, Events, Item, TokenEvents, Whole
from inkstream_client.options import (
    ChatOptions,
    EmbedOptions,
    GenerateOptions,
    Messages,
    Prompt,
    Texts,
    Tools,
)
from inkstream_client.results import Completion, Info, Token
from inkstream_client.retries import Retries


class AsyncStream(Generic[Item, Whole]):
    """A `Stream` for `async with` and `async for`."""

    def __init__(
        self,
        exchange: Callable[[], AbstractAsyncContextManager[httpx.Response]],
        events: Events[Item, Whole],
    ) -> None:
        self._exchange = exchange
        self._closing = AsyncExitStack()
        self._response: httpx.Response | None = None
        self._reader = EventReader(events)

    @property
    def result(self) -> Whole:
        """The whole answer, once the loop has run to its end."""
        return self._reader.result

    async def __aiter__(self) -> AsyncIterator[Item]:
        async with self._closing:
            with self._reader.reading(response := await self._open()):
                async for chunk in response.aiter_bytes():
                    for item in self._reader.feed(chunk):
                        yield item

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._closing.aclose()

    async def _open(self) -> httpx.Response:
        self._response = self._response or await self._closing.enter_async_context(self._exchange())
        return self._response


class AsyncClient:
    """Has the arguments and the methods of `Client`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        model: str | None = None,
        api_key: str | None = None,
        timeout: float | None = 600,
        max_retries: int = 3,
        max_in_flight: int = calls.MAX_IN_FLIGHT,
    ) -> None:
        self._http = calls.connect(httpx.AsyncClient, url, api_key, timeout)
        self._model = model
        self._max_retries = max_retries
        self._places = asyncio.Semaphore(calls.check_in_flight(max_in_flight))

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Continue a text or a list of token ids, and return the whole answer."""
        return await self._call(calls.generate(prompt, options, stream=False))

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> AsyncStream[Token, Completion]:
        """The same, token by token. The request is sent when the block or the loop is entered."""
        return self._stream(calls.generate(prompt, options, stream=True), TokenEvents())

    async def chat(
        self, messages: Messages, tools: Tools = None, **options: Unpack[ChatOptions]
    ) -> Reply:
        """Answer a conversation through the model's chat template."""
        return await self._call(calls.chat(messages, tools, options, stream=False))

    def stream_chat(
        self, messages: Messages, tools: Tools = None, **options: Unpack[ChatOptions]
    ) -> AsyncStream[ChatChunk, Reply]:
        """The same, piece by piece."""
        return self._stream(calls.chat(messages, tools, options, stream=True), ChatEvents(options))

    async def embed(self, texts: Texts, **options: Unpack[EmbedOptions]) -> list[list[float]]:
        """One vector for each text, in their order."""
        return await self._call(calls.embed(texts, options))

    async def tokenize(
        self, text: str, *, add_special_tokens: bool = True, model: str | None = None
    ) -> list[int]:
        """The ids that the model sees for a prompt."""
        return await self._call(calls.tokenize(text, add_special_tokens, model))

    async def detokenize(self, tokens: list[int], *, model: str | None = None) -> str:
        """The text that some ids stand for."""
        return await self._call(calls.detokenize(tokens, model))

    async def info(self, *, model: str | None = None) -> Info:
        """A model's device and limits, and a list of all the server's models."""
        return await self._call(calls.info(model))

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
        async with self._exchange(call.request(self._http, self._model), stream=False) as response:
            return call.result(response)

    def _stream(self, call: Call[Whole], events: Events[Item, Whole]) -> AsyncStream[Item, Whole]:
        request = call.request(self._http, self._model)
        return AsyncStream(lambda: self._exchange(request, stream=True), events)

    @asynccontextmanager
    async def _exchange(
        self, request: httpx.Request, stream: bool
    ) -> AsyncIterator[httpx.Response]:
        """A request holds its place through its retries, and until its answer is closed."""
        async with (
            self._places,
            aclosing(await self._send(request, self._max_retries, stream)) as response,
        ):
            yield response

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
