"""A failing request, a failing engine, and a server that is told to stop."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from inkstream.engine import engine
from inkstream.engine.request import Request
from inkstream.errors import LogitsError
from inkstream_server.api.generate import TokenEvents
from inkstream_server.hosting import server as hosting
from inkstream_server.serving import catalog
from tests.support.chat import chat_model
from tests.support.http import client_of, error_of, events_of, raw_post
from tests.support.models import tiny_model
from tests.support.serving import PATIENCE_SECONDS, Gate, complaints_in, hosted, wait_until

SECRET = "my diary"
BODY = {"prompt": SECRET, "ignore_eos": True}


@contextmanager
def crowded(**settings):
    """A server whose engine stands still, with one request running and two queued."""
    gate = Gate()
    with (
        tiny_model(wrap=gate.around, max_batch=1) as model,
        hosted(model, **settings) as (url, server, thread),
        client_of(url) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        gate.allow(0)
        answers = [
            pool.submit(client.post, path, json=BODY | {"stream": stream})
            for path, stream in [
                ("/generate", True),
                ("/generate", False),
                ("/v1/completions", True),
            ]
        ]
        stats = model.engine.stats
        try:
            wait_until(lambda: (stats().running, stats().waiting) == (1, 2))
            yield SimpleNamespace(**locals())
        finally:
            gate.open()


def expect_errors(answers, words):
    stream, whole, chunks = (answer.result() for answer in answers)
    name, last = events_of(stream)[-1]
    last_chunk = json.loads(chunks.text.rpartition("data: ")[2])
    assert name == "error"
    assert last["error"] == error_of(whole, 503) == last_chunk["error"]
    assert words in last["error"]["message"]


def expect_exit(busy):
    busy.thread.join(PATIENCE_SECONDS)
    assert not busy.thread.is_alive()


def explode(*_):
    raise KeyError(SECRET) from ValueError(SECRET)


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(hosting, "LAST_WORDS_SECONDS", 0.2)
    monkeypatch.setattr(catalog, "WATCHDOG_SECONDS", 0.01)


@pytest.mark.parametrize(
    ("owner", "method", "stream"),
    [(Request, "accept", False), (Request, "accept", True), (TokenEvents, "update", True)],
)
def test_a_bug_fails_one_request_and_is_logged_without_its_words(
    owner, method, stream, monkeypatch, caplog
):
    with tiny_model() as model, hosted(model) as (url, _, _), client_of(url) as client:
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, explode)
            response = client.post("/generate", json=BODY | {"stream": stream})
        error = events_of(response)[-1][1]["error"] if stream else error_of(response, 500)
        assert error["type"] == "server_error"
        assert client.post("/generate", json=BODY).is_success
    (record,) = complaints_in(caplog)
    for words in (response.headers["X-Request-Id"], "in explode", "KeyError", "ValueError"):
        assert words in record.getMessage()
    assert SECRET not in caplog.text + response.text


def test_a_dead_engine_fails_every_client_and_stops_the_server(caplog):
    with crowded() as busy:
        busy.model.engine.backend.launch = explode
        busy.gate.open()
        expect_errors(busy.answers, "has failed")
        error_of(busy.client.get("/health"), 503)
        expect_exit(busy)
    assert "in explode" in caplog.text
    assert SECRET not in caplog.text


def test_so_does_a_stuck_one(hasty, monkeypatch, caplog):
    with crowded() as busy:
        assert busy.client.get("/health").is_success
        monkeypatch.setattr(engine, "STUCK_AFTER_SECONDS", 0)
        expect_errors(busy.answers, "is stuck")
        expect_exit(busy)
    assert "in gated_launch" in caplog.text


def test_draining_refuses_new_work_and_finishes_the_rest(caplog):
    with crowded(drain_seconds=10 * PATIENCE_SECONDS) as busy, raw_post(busy.client, b"{", 9):
        busy.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: busy.client.get("/health").status_code == 503)
        for path in ("/generate", "/v1/completions", "/tokenize"):
            error_of(busy.client.post(path, json={"prompt": "a"}), 503)
        assert busy.client.get("/metrics").is_success
        busy.gate.open()
        stream, whole, chunks = (answer.result() for answer in busy.answers)
        assert events_of(stream)[-1][0] == "done"
        assert whole.json()["finish_reason"] == "length"
        assert chunks.text.endswith("data: [DONE]\n\n")
        expect_exit(busy)
    assert not complaints_in(caplog)


@pytest.mark.parametrize(("seconds", "signals"), [(0, 1), (0.2, 1), (10 * PATIENCE_SECONDS, 2)])
def test_the_deadline_or_a_second_signal_ends_the_rest_with_an_error(seconds, signals, caplog):
    with crowded(drain_seconds=seconds) as busy:
        for _ in range(signals):
            busy.server.handle_exit(signal.SIGTERM, None)
        expect_errors(busy.answers, "shut down")
        expect_exit(busy)
    assert not complaints_in(caplog)


def test_a_client_that_does_not_read_cannot_delay_the_exit(hasty, monkeypatch, caplog):
    monkeypatch.setattr(
        "inkstream_server.hosting.connection.CLIENT_TIMEOUT_SECONDS", 10 * PATIENCE_SECONDS
    )
    monkeypatch.setattr(TokenEvents, "update", lambda *_: b" " * 2**20)
    with crowded(drain_seconds=0.2) as busy:
        busy.gate.open()
        with raw_post(busy.client, json.dumps(BODY | {"stream": True}).encode()):
            wait_until(lambda: busy.model.engine.meter.endings["length"] == 4)
            busy.server.handle_exit(signal.SIGTERM, None)
            expect_exit(busy)
    assert not complaints_in(caplog)


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/v1/chat/completions"])
def test_logits_that_are_not_finite_are_a_500_that_is_not_worth_retrying(path, monkeypatch):
    def accept(*_):
        raise LogitsError

    monkeypatch.setattr(Request, "accept", accept)
    body = {"messages": [{"role": "user", "content": "a"}]} if "chat" in path else BODY
    with chat_model() as model, hosted(model) as (url, _, _), client_of(url) as client:
        response = client.post(path, json=body)
        assert "not finite" in error_of(response, 500)["message"]
        assert response.headers["X-Should-Retry"] == "false"
        assert "not finite" in client.post(path, json=body | {"stream": True}).text
        assert client.get("/health").is_success
