import json
import pickle
import socket

import pytest

from inkstream_client import (
    InvalidRequestError,
    NetworkError,
    QueueFullError,
    ServerError,
    UnavailableError,
)
from inkstream_client.retries import Retries
from tests.client.servers import HANG_UP, SUMMARY, Reply, event, events, scripted, watched

ANSWER = Reply(200, json.dumps(SUMMARY | {"tokens": []}))


def refusal(status, **headers):
    error = {"type": "any", "message": "not now", "param": None}
    return Reply(status, json.dumps({"error": error}), headers)


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that clients decide on, none of which is waited out."""
    decided, decide = [], Retries.pause_or_raise

    def record(retries, error):
        decided.append(decide(retries, error))
        return 0

    monkeypatch.setattr(Retries, "pause_or_raise", record)
    return decided


def test_passing_failures_are_retried_with_growing_pauses(connect, pauses):
    failures = [refusal(429), refusal(503), HANG_UP] * 2
    with scripted(*failures, ANSWER) as (url, _):
        assert connect(url, max_retries=6).generate("a").text == "a"
    for pause, longest in zip(pauses, [0.5, 1, 2, 4, 8, 8], strict=True):
        assert longest / 2 <= pause <= longest


def test_a_stream_is_retried_until_it_begins(connect, pauses):
    replies = HANG_UP, refusal(429, **{"Retry-After": "7"}), events(event("done", SUMMARY))
    with scripted(*replies) as (url, _), connect(url).stream("a") as stream:
        assert list(stream) == []
    assert stream.result.text == "a"
    assert 7 <= pauses[1] <= 8


@pytest.mark.parametrize(
    ("replies", "error", "words"),
    [
        ([refusal(503)] * 4, UnavailableError, "not now"),
        ([refusal(422)], InvalidRequestError, "not now"),
        ([refusal(500)], ServerError, "not now"),
        ([refusal(429, **{"Retry-After": "3600"})], QueueFullError, "not now"),
        ([Reply(502, "<h1>Oops</h1>")], ServerError, "502 Bad Gateway"),
        ([Reply(404, '{"error": "no"}')], ServerError, "404 Not Found"),
    ],
)
def test_when_the_client_gives_up(connect, pauses, replies, error, words):
    with scripted(*replies, ANSWER) as (url, unsent), pytest.raises(error, match=words) as raised:
        connect(url).generate("a")
    assert unsent == [ANSWER]
    assert pickle.loads(pickle.dumps(raised.value)).status == replies[-1].status


def test_a_port_where_nothing_listens(connect, pauses):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        client = connect(f"http://{address}", max_retries=2)
        assert client.health() is False
        assert pauses == []
        with pytest.raises(NetworkError, match=f"cannot connect to {address}"):
            client.info()
    assert len(pauses) == 2


def test_a_full_queue(connect):
    with watched(max_batch=1, max_queue=0) as server:
        server.gate.allow(0)
        client = connect(server.url, max_retries=0)
        with client.stream("a"), pytest.raises(QueueFullError, match="queue is full") as raised:
            client.generate("b")
    assert (raised.value.status, raised.value.retry_after) == (429, 1)
