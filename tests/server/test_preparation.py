"""What happens to a request before it reaches the engine is bounded too."""

import json
import socket
import threading
from contextlib import ExitStack

import pytest

from inkstream.lengths import MAX_SLIDING_PROMPT_TOKENS
from tests.support.http import client_of, error_of, raw_post, talking_to
from tests.support.models import tiny_model
from tests.support.serving import PATIENCE_SECONDS, hosted, wait_until

LONG_PROMPT = {"prompt": "a" * 3000, "overflow": "slide", "max_new_tokens": 1}


@pytest.fixture(scope="module")
def client():
    with tiny_model() as model, talking_to(model) as client:
        yield client


@pytest.mark.parametrize(
    ("param", "value"),
    [("prompt", [1] * (MAX_SLIDING_PROMPT_TOKENS + 1)), ("no_repeat_ngram_size", 65)],
    ids=["prompt", "ngram"],
)
def test_no_request_may_search_a_huge_history(client, param, value):
    response = client.post("/generate", json=LONG_PROMPT | {param: value})
    assert error_of(response, 422)["param"] == param


def test_a_body_in_utf_16_is_refused(client):
    response = client.post("/generate", content='{"prompt": "a"}'.encode("utf-16"))
    assert "UTF-8" in error_of(response, 422)["message"]


@pytest.mark.parametrize("body_waits", [False, True])
def test_an_offer_to_upgrade_is_passed_over(client, body_waits):
    body = b'{"prompt": "a"}'
    head = b"POST /generate HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
    head += b"Content-Length: %d\r\n" % len(body)
    address = client.base_url.host, client.base_url.port
    with socket.create_connection(address, PATIENCE_SECONDS) as connection:
        if body_waits:
            connection.sendall(head + b"Expect: 100-continue\r\n\r\n")
            assert connection.recv(1024).startswith(b"HTTP/1.1 100")
        connection.sendall(body if body_waits else head + b"\r\n" + body)
        assert connection.recv(1024).startswith(b"HTTP/1.1 200")


def test_prompts_that_wait_for_the_tokenizer_fill_the_queue_and_can_be_abandoned(monkeypatch):
    release, encoded = threading.Event(), []
    with (
        tiny_model(max_batch=1, max_queue=2) as model,
        hosted(model) as (url, server, _),
        client_of(url) as client,
    ):
        encode, service = model.tokenizer.encode, server.config.app.state.catalog.services["tiny"]

        def slow_encode(text):
            encoded.append(text)
            release.wait(PATIENCE_SECONDS)
            return encode(text)

        monkeypatch.setattr(model.tokenizer, "encode", slow_encode)
        with ExitStack() as connections:
            for _ in range(3):
                connections.enter_context(raw_post(client, json.dumps(LONG_PROMPT).encode()))
            wait_until(lambda: encoded and service._preparing.total() == 3)
            error_of(client.post("/generate", json=LONG_PROMPT), 429)
            error_of(client.post("/tokenize", json={"prompt": "a" * 3000}), 429)
            scored = {"prompt": [1], "max_tokens": 200, "logprobs": 20, "ignore_eos": True}
            assert client.post("/v1/completions", json=scored).status_code == 200
        wait_until(lambda: len(service._jobs) == 0)
        release.set()
        wait_until(lambda: service._preparing.total() == 0)
        assert len(encoded) == 1


def test_a_chat_that_may_compile_a_grammar_is_prepared_off_the_event_loop(monkeypatch):
    with tiny_model() as model, talking_to(model) as client:
        model.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
        prepare, threads = model.chat_format.prepare, []

        def noting_thread(*arguments):
            threads.append(threading.current_thread())
            return prepare(*arguments)

        monkeypatch.setattr(model.chat_format, "prepare", noting_thread)
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        for extra in ({}, {"regex": "a"}, {"reasoning_budget": 0}):
            client.post("/v1/chat/completions", json=body | extra).raise_for_status()
    event_loop, *others = threads
    assert event_loop not in others
