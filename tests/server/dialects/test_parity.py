"""Responses and Messages have the seeds, keys, limits and cancellation of chat completions."""

import json

import pytest

from tests.support.chat import chat_model
from tests.support.dialects import checked_answer
from tests.support.http import talking_to
from tests.support.serving import Gate, wait_until

ASK = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/responses": {"input": ASK, "max_output_tokens": 40},
    "/v1/messages": {"messages": ASK, "max_tokens": 40},
}
COLOUR = {"enum": ["red", "green"]}
FORMAT = {"format": {"type": "json_schema", "schema": COLOUR}}

pytestmark = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def model():
    with chat_model() as model:
        yield model


def text_of(answer):
    return answer.get("output", [answer])[0]["content"][0]["text"]


def test_the_reported_seed_gives_the_same_text_in_chat(client, path):
    options = {"temperature": 0.9, "top_k": 50, "ignore_eos": True}
    answer = checked_answer(client.post(path, json=BODIES[path] | options))
    body = BODIES["/v1/messages"] | options | {"seed": answer["seed"]}
    (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert text_of(answer) == choice["message"]["content"]


def test_a_format_is_enforced(client, path):
    names = {"/v1/responses": "text", "/v1/messages": "output_config"}
    answer = checked_answer(client.post(path, json=BODIES[path] | {names[path]: FORMAT, "seed": 0}))
    assert json.loads(text_of(answer)) in COLOUR["enum"]


def test_a_key_is_needed(model, path):
    with talking_to(model, api_keys=("sesame",)) as client:
        refused = client.post(path, json=BODIES[path], headers={"x-api-key": "wrong"})
        assert refused.json()["error"]["type"] == "authentication_error"
        checked_answer(client.post(path, json=BODIES[path], headers={"x-api-key": "sesame"}))


def test_a_full_queue_refuses_until_a_client_disconnects(path):
    gate, body = Gate(), BODIES[path] | {"stream": True, "ignore_eos": True}
    with (
        chat_model(wrap=gate.around, max_batch=1, max_queue=1) as model,
        talking_to(model) as client,
    ):
        gate.allow(0)
        try:
            with client.stream("POST", path, json=body), client.stream("POST", path, json=body):
                refused = client.post(path, json=body)
                assert refused.json()["error"]["type"] == "rate_limit_error"
            wait_until(lambda: model.engine.stats().waiting == 0)
        finally:
            gate.open()
        wait_until(lambda: model.engine.stats().running == 0)
        assert model.engine.meter.generated_tokens < 80
