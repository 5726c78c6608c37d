"""The client for ordinary code. Threads may share one."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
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


class Stream(Generic[Item, Whole]):
    """An answer as it is made. Leaving the block or the loop stops the work on the server."""

    def __init__(
        self,
        exchange: Callable[[], AbstractContextManager[httpx.Response]],
        events: Events[Item, Whole],
    ) -> None:
        self._exchange = exchange
        self._closing = ExitStack()
        self._response: httpx.Response | None = None
        self._reader = EventReader(events)

    @property
    def result(self) -> Whole:
        """The whole answer, once the loop has run to its end."""
        return self._reader.result

    def __iter__(self) -> Iterator[Item]:
        with self._closing, self._reader.reading(response := self._open()):
            for chunk in response.iter_bytes():
                yield from self._reader.feed(chunk)

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def _open(self) -> httpx.Response:
        self._response = self._response or self._closing.enter_context(self._exchange())
        return self._response


class Client:
    """`url` and `api_key` default to INKSTREAM_URL and INKSTREAM_API_KEY.

    `model` chooses among a server's models, for calls that name none.
    `timeout` is how many seconds the server may stay silent. `max_retries` is how often a call is
    repeated after a 429, a 503 or a failed connection. Calls beyond `max_in_flight` wait.
    """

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
        self._http = calls.connect(httpx.Client, url, api_key, timeout)
        self._model = model
        self._max_retries = max_retries
        self._places = threading.Semaphore(calls.check_in_flight(max_in_flight))

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Continue a text or a list of token ids, and return the whole answer."""
        return self._call(calls.generate(prompt, options, stream=False))

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> Stream[Token, Completion]:
        """The same, token by token. The request is sent when the block or the loop is entered."""
        return self._stream(calls.generate(prompt, options, stream=True), TokenEvents())

    def chat(
        self, messages: Messages, tools: Tools = None, **options: Unpack[ChatOptions]
    ) -> Reply:
        """Answer a conversation through the model's chat template."""
        return self._call(calls.chat(messages, tools, options, stream=False))

    def stream_chat(
        self, messages: Messages, tools: Tools = None, **options: Unpack[ChatOptions]
    ) -> Stream[ChatChunk, Reply]:
        """The same, piece by piece."""
        return self._stream(calls.chat(messages, tools, options, stream=True), ChatEvents(options))

    def embed(self, texts: Texts, **options: Unpack[EmbedOptions]) -> list[list[float]]:
        """One vector for each text, in their order."""
        return self._call(calls.embed(texts, options))

    def tokenize(
        self, text: str, *, add_special_tokens: bool = True, model: str | None = None
    ) -> list[int]:
        """The ids that the model sees for a prompt."""
        return self._call(calls.tokenize(text, add_special_tokens, model))

    def detokenize(self, tokens: list[int], *, model: str | None = None) -> str:
        """The text that some ids stand for."""
        return self._call(calls.detokenize(tokens, model))

    def info(self, *, model: str | None = None) -> Info:
        """A model's device and limits, and a list of all the server's models."""
        return self._call(calls.info(model))

    def health(self) -> bool:
        """Whether the server can be reached and can take requests. Never retried."""
        try:
            return calls.HEALTH.result(self._send(calls.HEALTH.request(self._http), 0))
        except (errors.NetworkError, errors.UnavailableError):
            return False

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, call: Call[Result]) -> Result:
        with self._exchange(call.request(self._http, self._model), stream=False) as response:
            return call.result(response)

    def _stream(self, call: Call[Whole], events: Events[Item, Whole]) -> Stream[Item, Whole]:
        request = call.request(self._http, self._model)
        return Stream(lambda: self._exchange(request, stream=True), events)

    @contextmanager
    def _exchange(self, request: httpx.Request, stream: bool) -> Iterator[httpx.Response]:
        """A request holds its place through its retries, and until its answer is closed."""
        with self._places, closing(self._send(request, self._max_retries, stream)) as response:
            yield response

    def _send(
        self, request: httpx.Request, max_retries: int, stream: bool = False
    ) -> httpx.Response:
        retries = Retries(max_retries)
        while True:
            try:
                with errors.network_errors():
                    response = self._http.send(request, stream=stream)
                    if response.is_success:
                        return response
                    response.read()
                raise errors.from_response(response)
            except errors.InkstreamError as error:
                pause = retries.pause_or_raise(error)
            time.sleep(pause)
