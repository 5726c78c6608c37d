"""A client that goes away costs at most two more steps, and a full queue refuses at once."""

import json
from contextlib import contextmanager

import pytest

from inkstream import GenerateOptions
from tests.support.backends import Watched
from tests.support.http import error_of, raw_post, talking_to
from tests.support.models import tiny_model
from tests.support.serving import Gate, complaints_in, wait_until

BYSTANDER = [1], GenerateOptions(max_new_tokens=15, seed=0, logprobs=1, ignore_eos=True)
"""Needs one page from start to end."""


class Paced:
    """A served engine that stands still, with `bystander` about to take its first step."""

    def __init__(self, model, gate, client):
        self.engine, self.gate, self.client = model.engine, gate, client
        self.steps = self.engine.backend.steps
        gate.allow(0)
        self.bystander = self.engine.submit(*BYSTANDER)
        wait_until(lambda: gate.blocked)

    def unfinished(self):
        stats = self.engine.stats()
        return stats.running + stats.waiting

    def advance(self, count):
        """Run this many steps, and return the lengths of the last one's spans."""
        goal = len(self.steps) + count
        self.gate.allow(count)
        wait_until(lambda: len(self.steps) == goal and self.gate.blocked)
        return self.steps[-1]

    def send(self, **body):
        before = self.unfinished()
        body |= {"max_new_tokens": 200, "ignore_eos": True}
        connection = raw_post(self.client, json.dumps(body).encode())
        wait_until(lambda: self.unfinished() > before)
        return connection


@contextmanager
def paced(**settings):
    gate = Gate()
    model = tiny_model(wrap=lambda b: gate.around(Watched(b, chunk_tokens=16)), **settings)
    with model, talking_to(model) as client:
        try:
            yield Paced(model, gate, client)
        finally:
            gate.open()


@pytest.mark.parametrize("stream", [True, False], ids=["streaming", "whole"])
@pytest.mark.parametrize(
    ("max_batch", "prompt", "spans"),
    [(1, "Hello", [1]), (2, "x" * 300, [16, 1]), (2, "Hello", [1, 1])],
    ids=["queued", "prefilling", "decoding"],
)
def test_a_disconnect_ends_the_work(tuned_backend, stream, max_batch, prompt, spans, caplog):
    with paced(max_batch=max_batch, **tuned_backend) as server:
        futures, submit = [], server.engine.submit_all
        server.engine.submit_all = lambda *a, **k: futures.extend(submit(*a, **k)) or futures[-1:]
        with server.send(prompt=prompt, stream=stream) as connection:
            assert server.advance(4) == spans
            if stream and spans == [1, 1]:  # tokens arrive while the answer is far from done
                with connection.makefile("rb") as lines:
                    assert b"event: token\n" in lines
        wait_until(lambda: futures and futures[0].cancelled())

        assert server.advance(2) == [1]
        stats = server.engine.stats()
        assert (stats.running, stats.waiting, stats.pages_used) == (1, 0, 1)
        server.gate.open()
        assert server.bystander.result() == server.engine.submit(*BYSTANDER).result()
    assert not complaints_in(caplog)


def test_a_disconnect_during_the_upload_or_the_tokenizing_leaves_nothing(caplog):
    body = json.dumps({"prompt": "x" * 200_000, "overflow": "slide", "max_new_tokens": 900})
    with paced() as server:
        raw_post(server.client, b'{"prompt": ', length=99).close()
        raw_post(server.client, body.encode()).close()
        server.client.post("/tokenize", content=json.dumps({"prompt": "x" * 400_000}))
        wait_until(lambda: server.unfinished() == 1)
        assert server.advance(2) == [1]
    assert not complaints_in(caplog)


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_answers_429_until_someone_leaves(stream):
    with paced(max_batch=1, max_queue=2) as server:
        with server.send(prompt="a"), server.send(prompt="b"):
            refused = server.client.post("/generate", json={"prompt": "c", "stream": stream})
            assert error_of(refused, 429)["type"] == "rate_limit_error"
            assert int(refused.headers["Retry-After"]) > 0
            assert server.client.get("/health").status_code == 200
        wait_until(lambda: server.unfinished() == 1)
        with server.send(prompt="c") as connection:
            server.gate.open()
            assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_client_that_reads_nothing_does_not_hold_the_engine_up():
    body = {"prompt": "a", "stream": True, "logprobs": 20, "max_new_tokens": 500}
    with (
        tiny_model(max_batch=1) as model,
        talking_to(model) as client,
        raw_post(client, json.dumps(body | {"ignore_eos": True}).encode()),
    ):
        wait_until(lambda: model.engine.meter.generated_tokens == 500)
        assert client.post("/generate", json={"prompt": "b"}).status_code == 200
