"""POST /v1/embeddings, against the library's own vectors."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from inkstream import load
from inkstream_server.http import budget
from inkstream_server.settings import MAX_EMBEDDED_TEXTS
from tests.support.embedding import LIMIT
from tests.support.http import client_of, error_of, raw_post, talking_to
from tests.support.models import tiny_model
from tests.support.serving import Gate, hosted, wait_until

PATH = "/v1/embeddings"
TEXTS = ["a short text", "", "Die Katze \N{CAT}", "a longer one, " * 15]


@pytest.fixture(scope="module")
def model(embedder):
    return embedder


@pytest.fixture(scope="module")
def client(model):
    with tiny_model() as talk, talking_to({"talk": talk, "find": model}) as client:
        yield client


@pytest.fixture
def gated(embedder):
    """A model with two places, whose first step is held."""
    with load(embedder.name, device="cpu", max_batch=1, max_queue=1) as model:
        gate = Gate()
        gate.around(model.engine.backend)
        gate.allow(0)
        yield model, gate
        gate.open()


def vectors(client, **body):
    return [each["embedding"] for each in client.post(PATH, json=body).json()["data"]]


@pytest.mark.parametrize("form", [openai.omit, "float"])
def test_the_sdk_gets_the_librarys_vectors_to_the_bit(client, model, form):
    with openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none") as sdk:
        answer = sdk.embeddings.create(model="find", input=TEXTS, encoding_format=form, user="me")
    assert [each.embedding for each in answer.data] == model.embed(TEXTS).tolist()
    assert [each.index for each in answer.data] == [0, 1, 2, 3]
    tokens = sum(len(model.tokenizer.encode(text)) for text in TEXTS)
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)
    assert (answer.model, answer.object) == ("find", "list")


def test_input_is_text_or_ids_and_one_or_a_list(client, model):
    text, expected = TEXTS[0], model.embed(TEXTS[0]).tolist()
    ids = client.post("/tokenize", json={"model": "find", "prompt": text}).json()["tokens"]
    for given in (text, [text], ids, [ids]):
        assert vectors(client, input=given) == expected
    assert vectors(client, input=[ids, text]) == 2 * expected


@pytest.mark.parametrize("ids", [[5, 6], [[5, 6]], [[59009]], ["a text", [5, 6]]])
def test_another_tokenizers_ids_are_refused_with_advice(client, ids):
    error = error_of(client.post(PATH, json={"input": ids}), 400)
    assert error["param"] == "input"
    assert error["message"].endswith("check_embedding_ctx_length=False")


def test_options_reach_the_model(client, model):
    text, options = "a" * 10 * LIMIT, {"dimensions": 7, "truncate": True}
    (vector,) = vectors(client, input=text, **options)
    assert (len(vector), [vector]) == (7, model.embed(text, **options).tolist())


def test_a_text_that_is_too_long_is_named(client):
    error = error_of(client.post(PATH, json={"input": ["a", "b", "c" * LIMIT]}), 400)
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")
    assert error["message"].startswith("input[2] is too long")


@pytest.mark.parametrize(
    "fields",
    [
        *({"input": bad} for bad in (None, [], [[]], 3, [1.5], [-1], [10**6], [None], "\ud800")),
        {"input": [""] * (MAX_EMBEDDED_TEXTS + 1)},
        *({"dimensions": bad} for bad in (0, 49, "3")),
        {"encoding_format": "int8"},
        {"prompt_name": "nobody's"},
        {"add_special_tokens": False},
        {"truncate_prompt_tokens": 5},
    ],
    ids=lambda fields: ascii(fields)[:40],
)
def test_bad_input_is_refused_by_name(client, fields):
    response = client.post(PATH, content=json.dumps({"input": "a"} | fields))
    assert error_of(response, 400)["param"] in fields


def test_the_most_texts_are_answered_in_order_while_others_embed_and_generate(client, model):
    texts = list(map(str, range(MAX_EMBEDDED_TEXTS)))
    body = {"prompt": "a", "seed": 1, "logprobs": 1, "max_new_tokens": 100, "ignore_eos": True}
    alone = client.post("/generate", json=body).json()
    with ThreadPoolExecutor() as crowd:
        many = crowd.submit(vectors, client, input=texts)
        generated = crowd.submit(client.post, "/generate", json=body)
        single = [vectors(client, input=text)[0] for text in texts[::128]]
    assert many.result()[::128] == single == model.embed(texts[::128]).tolist()
    assert generated.result().json() == alone


def test_the_wrong_model_points_to_the_right_one(client):
    wrong = client.post(PATH, json={"model": "talk", "input": "a"})
    assert error_of(wrong, 400)["message"].endswith("no embeddings. Set model to 'find'")
    for path in ("/generate", "/v1/completions"):
        wrong = client.post(path, json={"model": "find", "prompt": "a"})
        assert error_of(wrong, 400)["message"].endswith("no text. Set model to 'talk'")


def test_a_server_that_only_generates_says_what_to_serve():
    with tiny_model() as model, talking_to(model) as client:
        assert "MiniLM" in error_of(client.post(PATH, json={"input": "a"}), 400)["message"]


def test_a_server_that_only_embeds(model, caplog):
    caplog.set_level(logging.INFO, "inkstream_server.http.request_log")
    before = model.engine.meter.prompt_tokens
    with talking_to(model, api_keys=("key",)) as client:
        error_of(client.post(PATH, json={"input": "a"}), 401)
        client.headers["Authorization"] = "Bearer key"
        assert len(vectors(client, model="text-embedding-3-small", input=["a", "bc"])) == 2
        info = client.get("/info").json()
        assert (info["dimensions"], info["context_length"], info["defaults"]) == (48, LIMIT, {})
        assert info["models"][0]["tasks"] == ["embed"]
        assert client.get("/tokenizer_info").is_success
        counted = f"inkstream_prompt_tokens_total {before + 7}.0"
        wait_until(lambda: counted in client.get("/metrics").text)
        chat = {"messages": [{"role": "user", "content": "a"}]}
        for path, body in {"/generate": {"prompt": "a"}, "/v1/chat/completions": chat}.items():
            assert "/v1/embeddings" in error_of(client.post(path, json=body), 400)["message"]
    assert "prompt_tokens=7 texts=2" in caplog.text


def test_an_answer_that_would_take_too_much_memory_is_refused_before_any_work(
    client, model, monkeypatch
):
    monkeypatch.setattr(budget, "MAX_REQUEST_BYTES", 2**20)
    steps = model.engine.stats().steps
    assert "memory" in error_of(client.post(PATH, json={"input": ["a"] * 999}), 400)["message"]
    assert model.engine.stats().steps == steps


def test_a_full_queue_is_429_and_a_disconnect_ends_the_work(gated):
    model, gate = gated
    body = json.dumps({"input": ["a"] * 50}).encode()
    with talking_to(model) as client:
        with raw_post(client, body, path=PATH), raw_post(client, body, path=PATH):
            wait_until(lambda: gate.blocked and model.engine.stats().waiting)
            error_of(client.post(PATH, json={"input": "a"}), 429)
        wait_until(lambda: model.engine.meter.endings["cancelled"] == 2)
        gate.open()
        assert len(vectors(client, input="a")) == 1
    assert model.engine.stats().steps == 2


def test_a_shutdown_ends_a_waiting_request_with_503(gated):
    model, gate = gated
    with (
        hosted(model, drain_seconds=0) as (url, server, _),
        client_of(url) as client,
        ThreadPoolExecutor() as thread,
    ):
        waiting = thread.submit(client.post, PATH, json={"input": "a"})
        wait_until(lambda: gate.blocked)
        server.should_exit = True
        error_of(waiting.result(), 503)
