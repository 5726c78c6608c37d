"""What /v1 accepts and refuses, and that a request's sequences begin and end together."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from inkstream import GenerateOptions
from tests.support.chat import chat_model
from tests.support.serving import Gate, serving, wait_until

# The client marks its own method for completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

TEXT, CHAT = "completions", "chat/completions"
BODIES = {TEXT: {"prompt": "Hi"}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}
LONG = {"max_tokens": 400, "ignore_eos": True}


def post(client, route, **fields):
    content = json.dumps(BODIES[route] | fields)  # escapes a lone surrogate
    return httpx.post(f"{client.base_url}{route}", content=content)


def said(content, **fields):
    return {"messages": [{"role": "user", "content": content, **fields}]}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize("route", BODIES)
def test_nulls_and_harmless_fields_change_nothing(client, route):
    names = [*GenerateOptions.model_fields, "n", "stream", "stream_options", "model", "tools"]
    harmless = {"user": "u", "metadata": {}, "store": True, "best_of": 1, "tool_choice": "none"}
    fields = {"seed": 1, "max_tokens": 5}
    padded = post(client, route, **dict.fromkeys(names) | harmless | fields)
    assert padded.json()["choices"] == post(client, route, **fields).json()["choices"]


@pytest.mark.parametrize(
    ("route", "fields", "param", "words"),
    [
        (TEXT, {"max_tokens": -2}, "max_tokens", "max_tokens: Input should be greater"),
        (TEXT, {"max_new_tokens": 600, "overflow": "error"}, "max_new_tokens", "600 new ones"),
        (TEXT, {"max_tokens": 600, "overflow": "error"}, "max_tokens", "600 new ones"),
        (
            CHAT,
            {"max_completion_tokens": 600, "overflow": "error"},
            "max_completion_tokens",
            "600 new ones",
        ),
        (TEXT, {"max_tokens": 1, "max_new_tokens": 2}, "max_tokens", "disagree"),
        (TEXT, {"temperature": float("nan")}, "temperature", "finite"),
        (TEXT, {"temprature": 1}, "temprature", "did you mean 'temperature'"),
        (TEXT, {"n": 17}, "n", "16"),
        (TEXT, {"prompt": ["a"] * 17, "n": 16}, "n", "272 sequences"),
        (TEXT, {"prompt": ["a"] * 257}, "prompt", "256"),
        (TEXT, {"prompt": [[1], [True]]}, "prompt", "prompt[1][0]: "),
        (TEXT, {"prompt": [[1], [9999]]}, "prompt", "9999"),
        (TEXT, {"prompt": 3}, "prompt", "text, a list of token ids"),
        (TEXT, {"prompt": ["a", "a" * 600]}, "prompt", "prompt is too long"),
        (TEXT, {"n": 16, "overflow": "slide", "max_tokens": 600}, "max_tokens", "recompute"),
        (TEXT, {"suffix": "end"}, "suffix", "suffix is not supported"),
        (TEXT, {"best_of": 2}, "best_of", "best_of above n"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools", "tools[0].function: "),
        (CHAT, {"logprobs": 2}, "logprobs", "boolean"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"overflow": "slide"}, "max_tokens", "needs a limit"),
        (CHAT, {"chat_template_kwargs": {"think": True}}, "chat_template_kwargs", "'think'"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, said("a", role="critic"), "messages", "messages[0].role: "),
        (CHAT, said(None), "messages", "no content"),
        (CHAT, said([{"type": "image_url"}]), "messages", "'image_url'"),
        (CHAT, said("\ud800"), "messages", "Unicode"),
        (CHAT, said("a" * 600), "messages", "prompt is too long: 619 tokens"),
        (CHAT, said("a" * 10**6), "messages", "prompt is too long: 1000050 characters"),
        (CHAT, schema_format({"type": "tree"}), "response_format", "tree"),
        (CHAT, schema_format({}) | {"regex": "a"}, "regex", "cannot be used with"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "needs json_"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(client, route, fields, param, words):
    response = post(client, route, stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_errors_are_the_client_s_own_classes(client, model):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="", prompt="Hi", top_p=2)
    assert (refusal.value.param, refusal.value.type) == ("top_p", "invalid_request_error")
    with (
        serving(model, api_keys=("right",)) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="wrong") as stranger,
        pytest.raises(openai.AuthenticationError),
    ):
        stranger.models.list()


@pytest.fixture
def gated(connect):
    """An engine that holds four sequences, and takes no step until its gate lets it."""
    gate = Gate()
    with chat_model(wrap=gate.around, max_batch=2, max_queue=2) as model:
        gate.allow(0)
        yield gate, model.engine, connect(model)
        gate.open()


def unfinished(engine):
    stats = engine.stats()
    return stats.running + stats.waiting


def assert_ends_at_once(gate, engine):
    """The engine's thread is held at the gate, so it still lists what it was running."""
    wait_until(lambda: engine.stats().waiting == 0)
    steps = engine.stats().steps
    gate.open()
    wait_until(lambda: unfinished(engine) == 0)
    assert engine.stats().steps <= steps + 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields"), [(TEXT, {"prompt": ["a", "b"], "n": 2}), (CHAT, {"n": 4})]
)
def test_a_disconnect_cancels_every_sequence(gated, route, fields, stream):
    gate, engine, client = gated
    body = json.dumps(BODIES[route] | LONG | fields | {"stream": stream})
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        wait_until(lambda: gate.blocked and unfinished(engine) == 4)
    assert_ends_at_once(gate, engine)


def test_a_batch_is_admitted_whole_or_not_at_all(gated):
    gate, engine, client = gated
    other = engine.submit([1], GenerateOptions(max_new_tokens=1))
    wait_until(lambda: gate.blocked)
    with pytest.raises(openai.RateLimitError):
        client.completions.create(model="", prompt="a", n=4, extra_body=LONG)
    assert unfinished(engine) == 1
    with pytest.raises(openai.BadRequestError, match="the limit is 4"):
        client.completions.create(model="", prompt="a", n=5)
    gate.open()
    assert other.result().usage.completion_tokens == 1


def test_a_long_prompt_holds_up_neither_a_grammar_nor_a_short_prompt(connect, monkeypatch):
    began, release = threading.Event(), threading.Event()
    with chat_model() as model, ThreadPoolExecutor(1) as pool:
        client, encode = connect(model), model.encode

        def slow_when_long(prompt, options):
            if len(prompt) > 1000:
                began.set()
                release.wait()
            return encode(prompt, options)

        monkeypatch.setattr(model, "encode", slow_when_long)
        long = pool.submit(post, client, TEXT, prompt="a" * 5000, overflow="slide", max_tokens=1)
        try:
            wait_until(began.is_set)
            assert post(client, TEXT, regex="yes").json()["choices"][0]["text"] == "yes"
            assert post(client, CHAT, max_tokens=1).status_code == 200
        finally:
            release.set()
        assert long.result().status_code == 200
