"""Where requests go, what each one says, and how its answer is read."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Generic, TypeVar

import httpx

from inkstream_client.chat import ChatEvents, Reply
from inkstream_client.errors import MALFORMED, from_malformed
from inkstream_client.options import (
    ChatOptions,
    EmbedOptions,
    GenerateOptions,
    Messages,
    Prompt,
    Texts,
    Tools,
)
from inkstream_client.results import Completion, Info, read_completion, read_info, read_vectors

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_SECONDS = 5.0
MAX_IN_FLIGHT = 256
"""Enough to fill a GPU's batch, and fewer than a server with default settings admits."""

Result = TypeVar("Result")
Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)


def connect(kind: type[Http], url: str | None, api_key: str | None, timeout: float | None) -> Http:
    """An httpx client of either kind, with the environment filling in what is None."""
    if url is None:
        url = os.environ.get("INKSTREAM_URL") or DEFAULT_URL
    if api_key is None:
        api_key = os.environ.get("INKSTREAM_API_KEY", "")
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"the URL must begin with http:// or https://, as in {DEFAULT_URL}")
    # httpx would refuse such a key too, but with the key in its message.
    if not (api_key := api_key.strip()).isprintable():
        raise ValueError("the API key has a line break or another control character in it")
    return kind(
        base_url=url,
        headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else None,
        timeout=httpx.Timeout(timeout, connect=min(timeout or CONNECT_SECONDS, CONNECT_SECONDS)),
        limits=httpx.Limits(
            max_keepalive_connections=20
        ),  # `max_in_flight` is the cap on those in use
    )


@dataclass(frozen=True)
class Call(Generic[Result]):
    path: str
    read: Callable[[Any], Result]
    body: dict[str, object] | None = None
    model: str | None = None

    def request(
        self, http: httpx.Client | httpx.AsyncClient, default_model: str | None = None
    ) -> httpx.Request:
        choice = {"model": model} if (model := self.model or default_model) else {}
        if self.body is None:
            return http.build_request("GET", self.path, params=choice)
        # httpx's own encoder fails on NaN and lone surrogates, which the server refuses by name.
        content, headers = json.dumps(self.body | choice), {"Content-Type": "application/json"}
        return http.build_request("POST", self.path, content=content, headers=headers)

    def result(self, response: httpx.Response) -> Result:
        try:
            return self.read(response.json())
        except MALFORMED as error:
            raise from_malformed() from error


HEALTH: Call[bool] = Call("/health", lambda data: data["status"] == "ok")


def generate(prompt: Prompt, options: GenerateOptions, stream: bool) -> Call[Completion]:
    if "stream" in options:
        raise TypeError("stream is not an option: call generate() or stream()")
    body = {"prompt": prompt, **options, "stream": stream}
    return Call("/generate", read_completion, body, options.get("model"))


def chat(messages: Messages, tools: Tools, options: ChatOptions, stream: bool) -> Call[Reply]:
    if "stream" in options:
        raise TypeError("stream is not an option: call chat() or stream_chat()")
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    body: dict[str, object] = {"messages": messages, "tools": tools, **options, "stream": stream}
    if (alternatives := options.get("logprobs")) is not None:
        body |= {"logprobs": True, "top_logprobs": alternatives}
    if stream:
        body["stream_options"] = {"include_usage": True}
    return Call("/v1/chat/completions", ChatEvents(options).read_whole, body, options.get("model"))


def embed(texts: Texts, options: EmbedOptions) -> Call[list[list[float]]]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    body = {"input": listed, **options, "encoding_format": "base64"}
    return Call("/v1/embeddings", read_vectors, body, options.get("model"))


def check_in_flight(most: int) -> int:
    if most < 1:
        raise ValueError(f"max_in_flight must be at least 1, got {most}")
    return most


def tokenize(text: str, add_special_tokens: bool, model: str | None) -> Call[list[int]]:
    body = {"prompt": text, "add_special_tokens": add_special_tokens}
    return Call("/tokenize", itemgetter("tokens"), body, model)


def detokenize(tokens: list[int], model: str | None) -> Call[str]:
    return Call("/detokenize", itemgetter("prompt"), {"tokens": tokens}, model)


def info(model: str | None) -> Call[Info]:
    return Call("/info", read_info, model=model)
