"""No request or key can take the tokenizer, the queue or the memory from the others."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from inkstream_server.http import budget
from inkstream_server.serving import catalog
from inkstream_server.serving.workers import Lane
from tests.support.http import error_of, talking_to
from tests.support.models import tiny_model
from tests.support.serving import PATIENCE_SECONDS, Gate, wait_until

KEYS = ("first", "second")
FIRST, SECOND = ({"X-Api-Key": key} for key in KEYS)

gate = Gate()


@pytest.fixture(scope="module")
def model():
    with tiny_model(wrap=gate.around, max_batch=2, max_queue=0) as model:
        yield model


@pytest.fixture(scope="module")
def client(model):
    with talking_to(model, api_keys=KEYS) as client:
        client.headers.update(FIRST)
        yield client


@pytest.fixture
def hog(model, client, monkeypatch):
    """Sends a megabyte to /tokenize under the first key, where it stays until the test ends."""
    encode, began, release = model.tokenizer.encode, threading.Event(), threading.Event()

    def stuck_when_huge(text, *more):
        if len(text) == 2**20:
            began.set()
            release.wait(PATIENCE_SECONDS)
            return []
        return encode(text, *more)

    monkeypatch.setattr(model.tokenizer, "encode", stuck_when_huge)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(tokenize, client, 2**20)
        wait_until(began.is_set)
        yield
        release.set()
        assert answer.result().is_success


def tokenize(client, length, headers=None):
    return client.post("/tokenize", json={"prompt": "a" * length}, headers=headers)


def test_a_short_input_does_not_wait_behind_a_long_one(client, hog):
    for length in (3000, 100_000):
        assert len(tokenize(client, length).json()["tokens"]) == length


def test_keys_take_turns_in_a_lane():
    async def run_all():
        lane, order = Lane(1), []
        tasks = [
            asyncio.create_task(lane.run(key, lambda key=key: order.append(key)))
            for key in "aaaabbc"
        ]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks)
        lane.close()
        return "".join(order)

    assert asyncio.run(run_all()) == "abcbaa"


def test_a_key_that_fills_the_memory_leaves_the_other_its_share(client, hog, monkeypatch):
    monkeypatch.setattr(budget, "MAX_HELD_BYTES", 5 * 2**20 + 2**19)
    body = json.dumps({"prompt": "a"}).ljust(200_000)
    refusal = error_of(client.post("/tokenize", content=body), 429)
    assert refusal["code"] == "rate_limit_exceeded"
    assert client.post("/tokenize", content=body, headers=SECOND).is_success


def test_a_key_that_fills_the_queue_leaves_the_other_its_share(client):
    gate.allow(0)
    try:
        with client.stream("POST", "/v1/completions", json={"prompt": "a", "n": 2, "stream": True}):
            body = {"prompt": "a" * 3000, "overflow": "slide", "stream": True}
            error_of(client.post("/generate", json=body), 429)
            with client.stream("POST", "/generate", json=body, headers=SECOND) as other:
                assert other.status_code == 200
    finally:
        gate.open()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [1] * 400, "echo": True, "logprobs": 20}),
        ("/tokenize", {"prompt": "a" * 40_000}),
        ("/detokenize", {"tokens": [256] * 8000}),
    ],
)
def test_a_request_that_would_hold_too_much_is_refused(client, monkeypatch, path, body):
    assert client.post(path, json=body).is_success
    monkeypatch.setattr(budget, "MAX_REQUEST_BYTES", 2**20)
    assert "limit of 1 MiB of memory" in client.post(path, json=body).json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_outgrows_the_limit_is_ended(model, monkeypatch, stream):
    monkeypatch.setattr(budget, "MAX_REQUEST_BYTES", 2**20)
    monkeypatch.setattr(catalog, "WATCHDOG_SECONDS", 0.01)
    body = {"prompt": "a", "max_new_tokens": 400, "logprobs": 20, "ignore_eos": True}
    with talking_to(model) as client:
        gate.allow(200)
        response = client.post("/generate", json=body | {"stream": stream, "seed": 1})
        gate.open()
    assert "limit of 1 MiB of memory" in response.text[-300:]


def test_memory_is_given_back_after_work_that_never_reaches_the_engine(client, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(budget, "IDLE_SECONDS", 0)
    monkeypatch.setattr(budget, "release_free_memory", released.set)
    assert tokenize(client, 50_000).is_success
    assert released.wait(PATIENCE_SECONDS)
