"""The client for ordinary code. Threads may share one."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Self, Unpack

import httpx

from inkstream_client import calls, errors
from inkstream_client.calls import Call, Result
from inkstream_client.events import EventReader
from inkstream_client.options import GenerateOptions, Prompt
from inkstream_client.results import Completion, Info, Token
from inkstream_client.retries import Retries


class Stream:
    """Tokens as they are made. Leaving the block or the loop stops the work on the server."""

    def __init__(self, send: Callable[[], httpx.Response]) -> None:
        self._send = send
        self._response: httpx.Response | None = None
        self._reader = EventReader()

    @property
    def result(self) -> Completion:
        """The whole answer, once the loop has run to its end."""
        return self._reader.result

    def __iter__(self) -> Iterator[Token]:
        with closing(self._open()) as response, self._reader.reading(response):
            for chunk in response.iter_bytes():
                yield from self._reader.feed(chunk)

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open().close()

    def _open(self) -> httpx.Response:
        self._response = self._response or self._send()
        return self._response


class Client:
    """`url` and `api_key` default to INKSTREAM_URL and INKSTREAM_API_KEY.

    `timeout` is how many seconds the server may stay silent. `max_retries` is how often a call is
    repeated after a 429, a 503 or a failed connection.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        max_retries: int = 3,
    ) -> None:
        self._http = calls.connect(httpx.Client, url, api_key, timeout)
        self._max_retries = max_retries

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Continue a text or a list of token ids, and return the whole answer."""
        return self._call(calls.generate(prompt, options, stream=False))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """The same, token by token. The request is sent when the block or the loop is entered."""
        request = calls.generate(prompt, options, stream=True).request(self._http)
        return Stream(lambda: self._send(request, self._max_retries, stream=True))

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that the model sees for a prompt."""
        return self._call(calls.tokenize(text, add_special_tokens))

    def detokenize(self, tokens: list[int]) -> str:
        """The text that some ids stand for."""
        return self._call(calls.detokenize(tokens))

    def info(self) -> Info:
        """The server's model, device and limits."""
        return self._call(calls.INFO)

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
        return call.result(self._send(call.request(self._http), self._max_retries))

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
