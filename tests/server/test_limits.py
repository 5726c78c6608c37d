"""Whatever a client can make the server hold or wait for has a limit."""

import json
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inkstream_server.api import streaming
from inkstream_server.http import budget
from inkstream_server.settings import (
    MAX_HEAD_BYTES,
    MAX_JSON_DEPTH,
    MAX_JSON_MEMBERS,
    MAX_JSON_VALUES,
    SMALL_REQUEST_BYTES,
)
from tests.support.http import error_of, raw_post, talking_to
from tests.support.models import tiny_model
from tests.support.serving import PATIENCE_SECONDS, Gate, complaints_in, wait_until

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
LONG = {"prompt": "a", "max_new_tokens": 400, "ignore_eos": True}

gate = Gate()


@pytest.fixture(scope="module")
def model():
    with tiny_model(wrap=gate.around, max_batch=1) as model:
        yield model


@pytest.fixture(scope="module")
def client(model):
    with talking_to(model) as client:
        yield client


@pytest.fixture(autouse=True)
def _leaves_nothing_behind(model, caplog):
    yield
    gate.open()
    wait_until(lambda: unfinished(model) == 0)
    assert not [each for each in caplog.get_records("call") if each.levelname != "INFO"]


@pytest.fixture
def impatient(monkeypatch):
    for module in ("hosting.connection", "http.uploads"):
        monkeypatch.setattr(f"inkstream_server.{module}.CLIENT_TIMEOUT_SECONDS", 0.3)


def unfinished(model):
    stats = model.engine.stats()
    return stats.running + stats.waiting


@contextmanager
def expecting_cancellation(model):
    endings = model.engine.meter.endings
    before = endings["cancelled"]
    yield
    wait_until(lambda: endings["cancelled"] == before + 1)


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE_SECONDS)


def read_all(connection):
    """Until the server hangs up."""
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**20):
            received += chunk
    return received


def refusal_of(client, field):
    """The server's complaint about a body that has this JSON text in an unknown field."""
    return error_of(client.post("/tokenize", content=f'{{"x": {field}}}'), 422)["message"]


@given(text=st.text('[]{}",:\\a', max_size=12), excess=st.integers(-1, 1), opener=st.booleans())
def test_nesting_is_limited_exactly_whatever_the_strings_hold(client, text, excess, opener):
    value = text
    for _ in range(MAX_JSON_DEPTH - 1 + excess):
        value = [text, value] if opener else {text: value}
    assert ("nested deeper" if excess > 0 else "unknown") in refusal_of(client, json.dumps(value))


@pytest.mark.parametrize(
    ("item", "most", "limit"),
    [("0", MAX_JSON_VALUES, MAX_JSON_VALUES), ("[]", MAX_JSON_MEMBERS - 3, MAX_JSON_MEMBERS)],
)
def test_lists_are_limited_in_length(client, item, most, limit):
    assert "unknown" in refusal_of(client, f"[{','.join([item] * most)}]")
    assert f"limit of {limit}" in refusal_of(client, f"[{','.join([item] * (most + 1))}]")


def test_large_bodies_share_a_limit_that_small_ones_pass(client, model, monkeypatch):
    large = json.dumps(LONG).encode().ljust(SMALL_REQUEST_BYTES + 1)
    monkeypatch.setattr(budget, "MAX_HELD_BYTES", 6 * len(large))
    gate.allow(0)
    with raw_post(client, large):
        wait_until(lambda: unfinished(model) == 1)
        refused = client.post("/generate", content=large)
        assert "large" in error_of(refused, 429)["message"]
        assert refused.headers["Retry-After"]
        assert client.post("/tokenize", json={"prompt": "a"}).is_success
    gate.open()
    wait_until(lambda: client.post("/generate", content=large).is_success)


@pytest.mark.parametrize(("excess", "status"), [(0, b"200"), (1, b"431")])
def test_headers_are_limited_in_size(client, excess, status):
    head = b"GET /health HTTP/1.1\r\nConnection: close\r\nFiller: "
    with connect(client) as connection:
        connection.sendall(head.ljust(MAX_HEAD_BYTES - 4 + excess, b"x") + b"\r\n\r\n")
        assert read_all(connection).split()[1] == status


def test_what_is_not_http_gets_the_usual_error(client, caplog):
    with connect(client) as connection:
        connection.sendall(b"hello\r\n\r\n")
        head, body = read_all(connection).split(b"\r\n\r\n")
    assert (head.split()[1], json.loads(body)["error"]["type"]) == (b"400", "invalid_request_error")
    assert len(complaints_in(caplog)) == 1
    caplog.clear()


@pytest.mark.parametrize("sent", [b"", HEALTH[:-2], HEALTH + HEALTH[:-2]], ids=len)
def test_a_client_that_never_finishes_its_headers_is_dropped(client, impatient, sent):
    with connect(client) as connection:
        connection.sendall(sent)
        assert read_all(connection).count(b"HTTP/1.1 200") == sent.count(HEALTH)


@pytest.mark.parametrize(
    "start",
    [
        b"POST /generate HTTP/1.1\r\nFiller: ",
        b"POST /generate HTTP/1.1\r\nContent-Length: 4000000\r\n\r\n",
        b"POST /generate HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n",
    ],
    ids=["headers", "body", "refused-body"],
)
def test_trickling_buys_no_time(client, impatient, start):
    def is_dropped():
        with suppress(ConnectionError):
            connection.sendall(b" ")
            return False
        return True

    with connect(client) as connection:
        connection.sendall(start)
        wait_until(is_dropped)


def test_a_client_that_never_finishes_its_body_is_told_so(client, impatient):
    with raw_post(client, b'{"prompt": ', length=99) as connection:
        answer = read_all(connection)
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"timeout_error" in answer


@pytest.mark.skipif(sys.platform != "linux", reason="it is Linux that drops it")
def test_a_client_that_stops_reading_is_dropped_and_its_work_is_cancelled(client, model, impatient):
    body = json.dumps(LONG | {"stream": True, "logprobs": 20}).encode()
    gate.allow(LONG["max_new_tokens"] - 1)  # more than the socket takes in, but never the end
    with ExitStack() as still_open, expecting_cancellation(model):
        still_open.enter_context(raw_post(client, body))


def test_a_waiting_stream_gets_comments_and_outlives_the_timeout(client, impatient, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.1)
    gate.allow(0)
    with client.stream("POST", "/generate", json={"prompt": "a", "stream": True}) as response:
        assert response.headers["X-Accel-Buffering"] == "no"
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(5)] == [": keep-alive"] * 5
        gate.open()
        assert "event: done" in list(lines)


def test_a_backlog_that_goes_out_in_pieces_is_whole(client, monkeypatch):
    body = LONG | {"stream": True, "seed": 1, "max_new_tokens": 200, "prompt": [1]}
    expected = client.post("/generate", json=body).text
    monkeypatch.setattr(streaming, "LONGEST_WRITE", 0)
    assert client.post("/generate", json=body).text == expected


def test_a_disconnect_cancels_a_request_that_has_another_pipelined_behind_it(client, model):
    gate.allow(0)
    with expecting_cancellation(model), raw_post(client, json.dumps(LONG).encode()) as connection:
        wait_until(lambda: unfinished(model) == 1)
        connection.sendall(HEALTH)


def test_pipelined_requests_are_all_answered(client):
    with connect(client) as connection:
        connection.sendall(HEALTH * 40 + HEALTH.replace(b"1.1", b"1.0"))
        assert read_all(connection).count(b"HTTP/1.1 200") == 41
