"""POST /generate on a real socket: its answers, its streams and its refusals."""

import json
import re

import pytest

from inkstream.sampling.draw import NO_TOKEN
from inkstream_server.settings import MAX_BODY_BYTES
from tests.support.backends import model_on, scripted_backend
from tests.support.http import error_of, events_of, raw_post, talking_to
from tests.support.models import byte_tokenizer, tiny_model


@pytest.fixture(scope="module")
def client():
    with tiny_model() as model, talking_to(model, prefix_cache="off") as client:
        yield client


def post(client, **body):
    return client.post("/generate", json=body)


def test_the_documented_example(gpt2):
    with talking_to(gpt2) as client:
        body = {"prompt": "The capital of France is", "max_new_tokens": 2, "temperature": 0}
        assert post(client, **body, seed=4821).json() == {
            "text": " the capital",
            "tokens": [{"id": 262, "text": " the"}, {"id": 3139, "text": " capital"}],
            "finish_reason": "length",
            "seed": 4821,
            "usage": {"prompt_tokens": 5, "completion_tokens": 2, "cached_tokens": 0},
        }


@pytest.mark.parametrize(
    "fields",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 200, "ignore_eos": True},
        {"logprobs": 0, "prompt": [1, 2, 3], "seed": -(2**63)},
        {"logprobs": 3, "prompt": "", "seed": 2**64 - 1},
        {"logit_bias": {"256": 100}},
        {"logit_bias": {"32": 100}, "stop": "AAA"},
        {"prompt": "x" * 496},
        {"prompt": "x" * 9000, "overflow": "slide", "max_new_tokens": 2},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_a_stream_is_the_whole_answer_in_pieces(client, fields):
    body = {"prompt": "Hello", "seed": 7} | fields
    whole = post(client, **body).raise_for_status().json()
    tokens = whole.pop("tokens")
    expected = [*(("token", token) for token in tokens), ("done", whole)]
    assert events_of(post(client, **body, stream=True)) == expected
    assert "".join(token["text"] for token in tokens) == whole["text"]
    assert (whole["usage"]["completion_tokens"], whole["seed"]) == (len(tokens), body["seed"])
    for token in tokens if "logprobs" in fields else ():
        assert token.keys() == {"id", "text", "bytes", "logprob", "top_logprobs"}
        assert [*map(set, token["top_logprobs"])] == [{"id", "text", "bytes", "logprob"}] * body[
            "logprobs"
        ]


@pytest.mark.parametrize(
    ("accept", "fields", "media_type"),
    [
        ("*/*", {}, "application/json"),
        ("text/event-stream", {}, "text/event-stream"),
        ("text/event-stream", {"stream": False}, "application/json"),
        ("application/json", {"stream": True}, "text/event-stream"),
    ],
)
def test_the_stream_field_outranks_the_accept_header(client, accept, fields, media_type):
    response = client.post("/generate", json={"prompt": "a"} | fields, headers={"Accept": accept})
    assert response.headers["content-type"].startswith(media_type)


def test_no_text_can_break_an_event_and_a_failure_is_the_last_event():
    text = "\u2028\r\n\ndata: é"
    ids = byte_tokenizer().encode(text).ids
    with (
        model_on(scripted_backend([*ids, NO_TOKEN, NO_TOKEN])) as model,
        talking_to(model) as client,
    ):
        *tokens, (name, last) = events_of(post(client, prompt="a", max_new_tokens=99, stream=True))
        assert last["error"] == error_of(post(client, prompt="a"), 500)
    assert "".join(token["text"] for _, token in tokens) == text
    assert name == "error"


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_json_is_read_whatever_it_is_called(client, kind, encoding):
    headers = {"Content-Type": kind} if kind else {}
    response = client.post("/generate", content='{"prompt": "é"}'.encode(encoding), headers=headers)
    assert response.json()["usage"]["prompt_tokens"] == 2


HUGE = "9" * 400
NEVER_VALID = ["NaN", "Infinity", "-Infinity", "1e999", HUGE, f"-{HUGE}", '"\\ud800"', "[[]]"]
NOT_NUMBERS = ['"3"', "true", "{}"]
BAD_VALUES = {
    "prompt": ["null", "3", "{}", "[257]", "[-1]", f"[{HUGE}]", "[true]", '["3"]', "[1.5]"],
    "max_new_tokens": [*NOT_NUMBERS, "-1", "1.5", str(2**63)],
    "temperature": [*NOT_NUMBERS, "-0.1"],
    "top_k": [*NOT_NUMBERS, "-2", "1000001", "2.5"],
    "top_p": [*NOT_NUMBERS, "-0.1", "1.1"],
    "min_p": [*NOT_NUMBERS, "-0.1", "1.1"],
    "repetition_penalty": [*NOT_NUMBERS, "0", "-1", "1e300"],
    "no_repeat_ngram_size": [*NOT_NUMBERS, "-1"],
    "presence_penalty": [*NOT_NUMBERS, "2.1", "-2.1"],
    "frequency_penalty": [*NOT_NUMBERS, "2.1", "-2.1"],
    "logit_bias": [
        *(f'{{"{key}": 1}}' for key in ("257", "-1", "x", "", "\\ud800", "9" * 5000)),
        *(f'{{"1": {bias}}}' for bias in ("101", "NaN", "null", "true")),
    ],
    "seed": [*NOT_NUMBERS, "1.5", str(2**64), str(-(2**63) - 1)],
    "stop": ["[1]", "{}", json.dumps("x" * 257), json.dumps(["x"] * 33)],
    "logprobs": [*NOT_NUMBERS, "-1", "21"],
    "overflow": ['"cut"'],
    **{name: ["1", '"true"'] for name in ("ignore_eos", "use_cache", "stream")},
}


@pytest.mark.parametrize("field", BAD_VALUES)
def test_a_bad_value_is_refused_by_name_before_a_stream_begins(client, field):
    for value in NEVER_VALID + BAD_VALUES[field]:
        body = f'{{"prompt": "a", "stream": true, "{field}": {value}}}'
        error = error_of(client.post("/generate", content=body), 422)
        assert (error["param"], error["type"]) == (field, "invalid_request_error"), value
        assert field in error["message"]
        assert len(error["message"]) < 1000
    assert post(client, prompt="a").status_code == 200


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        (b"", None, "JSON"),
        (b'{"prompt": "a"', None, "not valid JSON"),
        (b"prompt=a", None, "not valid JSON"),
        (b'{"prompt": "\xff"}', None, "not valid JSON"),
        (b"[" * 100_000, None, "nested deeper"),
        (b'{"seed": ' + b"9" * 5000 + b"}", None, "not valid JSON"),
        (b"[]", None, "JSON object"),
        (b"null", None, "JSON object"),
        (b"{}", "prompt", "required"),
        ({"max_tokens": 1}, "max_tokens", "did you mean 'max_new_tokens'"),
        ({"\ud800": 1}, "\\ud800", "unknown field"),
        ({"prompt": "x" * 513}, "prompt", "prompt is too long: 513 tokens.* 512"),
        ({"prompt": [1] * 3000}, "prompt", "prompt is too long: 3000 tokens"),
        ({"prompt": "x" * 4_000_000}, "prompt", "prompt is too long: 4000000 characters"),
        ({"prompt": "x" * 497}, "max_new_tokens", "497 tokens and 16 new.* 512"),
        ({"overflow": "slide", "max_new_tokens": 2**62}, "max_new_tokens", "sliding.*524288"),
        (
            {"overflow": "slide", "max_new_tokens": 1400, "use_cache": False},
            "max_new_tokens",
            "use_cache=false.*524288",
        ),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_body_is_refused_with_its_cause(client, body, param, words):
    content = body if isinstance(body, bytes) else json.dumps({"prompt": "a"} | body)
    error = error_of(client.post("/generate", content=content), 422)
    assert error["param"] == param
    assert re.search(words, error["message"]), error


def test_the_body_limit_is_exact_with_or_without_a_length(client):
    fitting = b'{"prompt": "a"}'.ljust(MAX_BODY_BYTES)
    assert client.post("/generate", content=fitting).status_code == 200
    error_of(client.post("/generate", content=iter([fitting, b" "])), 413)
    with raw_post(client, b"", length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"  # without waiting for the body
