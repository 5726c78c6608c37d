"""Where the options that a request leaves out come from."""

import pytest
from pydantic import ValidationError

from inkstream import GenerateOptions
from inkstream.language_model import ModelCard
from inkstream_server.settings import Settings
from tests.support.chat import chat_model
from tests.support.http import error_of, talking_to
from tests.support.models import TINY

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "seed": 1, "max_tokens": 20}


@pytest.fixture(scope="module")
def model():
    with chat_model() as model:
        yield model


def test_the_request_outranks_the_operator_who_outranks_the_model(model):
    model.card = ModelCard("abc123", {"temperature": 0.5, "top_k": 2})
    with talking_to(model, defaults=["top_k=50", "stop=END"]) as client:
        info = client.get("/info").json()
        left_out, same, *others = (
            client.post(CHAT, json=HELLO | fields).json()["choices"]
            for fields in ({}, {"temperature": 0.5, "top_k": 50}, {"top_k": 2}, {"temperature": 1})
        )
    assert left_out == same
    assert same not in others
    plain = GenerateOptions(top_k=50, stop="END").model_dump()
    assert info["revision"] == "abc123"
    assert info["defaults"] == {
        "generate": plain | {"overflow": "error"},
        "completions": plain | {"overflow": "stop"},
        "chat": plain | {"overflow": "stop", "temperature": 0.5, "max_new_tokens": None},
    }


def test_a_default_gives_way_to_a_request_that_conflicts_with_it(model):
    body = {"prompt": "a", "json_schema": {"const": 1}, "max_new_tokens": 2, "temperature": None}
    with talking_to(model, defaults={"regex": "x+", "min_new_tokens": 9}) as client:
        assert client.post("/generate", json=body).json()["text"] == "1"


def test_a_model_that_slides_does_so_by_default(model):
    model.card = ModelCard(slides=True)
    body = {"prompt": "a" * 510, "max_new_tokens": 5, "ignore_eos": True}
    with talking_to(model) as client:
        for path in ("/generate", "/v1/completions"):
            assert client.post(path, json=body).json()["usage"]["completion_tokens"] == 5
        error_of(client.post("/generate", json=body | {"overflow": "error"}), 422)
        endless = client.post("/v1/completions", json=body | {"max_new_tokens": -1}).json()
    assert endless["usage"]["total_tokens"] == TINY.max_positions


@pytest.mark.parametrize(
    ("assignment", "words"),
    [("top_k", "has no value"), ("heat=1", "'heat' is not an option"), ("top_p=2", "top_p: Input")],
)
def test_a_bad_default_is_refused_by_name(assignment, words):
    with pytest.raises(ValidationError, match=words):
        Settings(defaults=[assignment])
