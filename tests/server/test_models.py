"""Several models in one server."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from inkstream.errors import InkstreamError
from inkstream_server.settings import parse_models
from tests.support.chat import chat_model
from tests.support.http import error_of, raw_post, talking_to
from tests.support.models import VARIANTS, tiny_model
from tests.support.serving import Gate, wait_until

PROMPT = "a prompt that is long enough to fill two pages"
MESSAGES = [{"role": "user", "content": "a"}]
CHATS = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
}
BODIES = {
    "/generate": {"prompt": "a"},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/v1/completions": {"prompt": "a"},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    **CHATS,
}


@pytest.fixture(scope="module")
def models():
    with tiny_model(VARIANTS["llama"]) as plain, chat_model() as talk:
        yield {"plain": plain, "org/talk 2": talk}


@pytest.fixture(scope="module")
def client(models):
    with talking_to(models) as client:
        yield client


def test_every_model_is_listed_and_described(client, models):
    assert [each["id"] for each in client.get("/v1/models").json()["data"]] == list(models)
    assert client.get("/info").json()["model"] == "plain"
    assert client.get("/info").json()["models"] == [
        {"name": "plain", "tasks": ["generate"]},
        {"name": "org/talk 2", "tasks": ["generate", "chat"]},
    ]
    for name, model in models.items():
        assert client.get(f"/v1/models/{name}").json()["id"] == name
        info = client.get("/info", params={"model": name}).json()
        assert (info["model"], info["vocab_size"]) == (name, model.tokenizer.size)
        described = client.get("/tokenizer_info", params={"model": name}).json()
        assert described["chat_template"] == model.tokenizer.chat_template


def test_the_named_model_answers(client, models):
    for name, model in models.items():
        body = {"model": name, "prompt": "<|im_end|>"}
        ids = client.post("/tokenize", json=body).json()["tokens"]
        assert ids == model.tokenizer.encode(body["prompt"])
        text = client.post("/detokenize", json={"model": name, "tokens": ids}).json()["prompt"]
        assert text == body["prompt"]
        expected = model.generate(ids, seed=1).text
        assert client.post("/generate", json=body | {"seed": 1}).json()["text"] == expected
        answer = client.post("/v1/completions", json=body | {"seed": 1}).json()
        assert (answer["model"], answer["choices"][0]["text"]) == (name, expected)


@pytest.mark.parametrize("unnamed", [{}, {"model": None}, {"model": ""}])
def test_no_name_means_the_first_model_that_can(client, unnamed):
    assert client.post("/v1/completions", json={"prompt": "a"} | unnamed).json()["model"] == "plain"
    for path, body in CHATS.items():
        assert client.post(path, json=body | unnamed).json()["model"] == "org/talk 2"


def test_unnamed_ids_suit_the_model_that_generates_even_if_it_is_not_first(models, embedder):
    with talking_to({"find": embedder, "plain": models["plain"]}) as client:
        ids = client.post("/tokenize", json={"prompt": PROMPT}).json()["tokens"]
    assert ids == models["plain"].tokenizer.encode(PROMPT) != embedder.tokenizer.encode(PROMPT)


def test_with_no_chat_template_at_all_each_route_names_its_own_field(models):
    with talking_to(models["plain"]) as client:
        for path, param in {"/v1/chat/completions": "messages", "/v1/responses": "input"}.items():
            assert error_of(client.post(path, json=CHATS[path]), 400)["param"] == param


def test_an_unknown_name_is_404_with_the_known_ones(client):
    responses = [client.post(path, json=body | {"model": "gpt"}) for path, body in BODIES.items()]
    responses += map(client.get, ["/info?model=gpt", "/tokenizer_info?model=gpt", "/v1/models/gpt"])
    for response in responses:
        assert response.status_code == 404
        assert "'plain', 'org/talk 2'" in response.json()["error"]["message"]
    assert error_of(responses[0], 404)["code"] == "model_not_found"


@pytest.mark.parametrize("path", CHATS)
def test_a_model_that_cannot_chat_points_to_one_that_can(client, path):
    response = client.post(path, json=CHATS[path] | {"model": "plain"})
    assert response.status_code == 400
    expected = "the model 'plain' has no chat template. Set model to 'org/talk 2'"
    assert response.json()["error"]["message"] == expected


def test_under_load_each_seeded_answer_equals_its_solo_answer(client, models):
    def answer(body):
        return client.post("/generate", json=body).raise_for_status().json()["tokens"]

    options = {"logprobs": 1, "max_new_tokens": 48, "ignore_eos": True}
    bodies = [
        {"model": name, "prompt": PROMPT * (1 + seed % 4), "seed": seed, **options}
        for seed in range(12)
        for name in models
    ]
    solo = list(map(answer, bodies))
    with ThreadPoolExecutor(len(bodies)) as crowd:
        assert list(crowd.map(answer, 2 * bodies)) == 2 * solo


def test_twins_share_no_prefix_and_are_told_apart_in_metrics_and_logs(caplog):
    caplog.set_level(logging.INFO, "inkstream_server.http.request_log")
    with tiny_model() as a, tiny_model() as b, talking_to({"a": a, "b c": b}) as client:
        answers = [
            client.post("/generate", json={"model": name, "prompt": PROMPT}).json()
            for name in ("a", "b c", "a")
        ]
        client.post("/generate", json={"model": "secret", "prompt": PROMPT})
        text = client.get("/metrics").text
    assert [answer["usage"]["cached_tokens"] for answer in answers] == [0, 0, 32]
    families = list(text_string_to_metric_families(text))
    assert len({family.name for family in families}) == len(families)

    def by_model(name):
        samples = (each for family in families for each in family.samples)
        return {each.labels["model"]: each.value for each in samples if each.name == name}

    assert by_model("inkstream_cached_tokens_total") == {"a": 32, "b c": 0}
    assert by_model("inkstream_first_token_seconds_count") == {"a": 2, "b c": 1}
    assert by_model("inkstream_http_requests_total") == {"a": 2, "b c": 1, "": 1}
    lines = [dict(field.split("=") for field in line.split()) for line in caplog.messages[:4]]
    assert [line.get("model") for line in lines] == ["a", "b%20c", "a", None]


def test_one_models_full_queue_leaves_the_other_open_and_either_can_fail_the_health_check():
    gate = Gate()
    with (
        tiny_model(wrap=gate.around, max_batch=1, max_queue=0) as busy,
        tiny_model() as other,
        talking_to({"busy": busy, "other": other}) as client,
    ):
        gate.allow(0)
        with raw_post(client, b'{"prompt": "a"}'):
            wait_until(lambda: gate.blocked)
            error_of(client.post("/generate", json={"prompt": "a"}), 429)
            assert client.post("/generate", json={"model": "other", "prompt": "a"}).is_success
        gate.open()
        other.close()
        error_of(client.get("/health"), 503)


def test_a_model_is_not_stuck_while_a_neighbours_longest_step_could_hold_it_up(monkeypatch):
    gate = Gate()
    with tiny_model(wrap=gate.around) as held_up, tiny_model() as slow:
        slow.engine.patience = 1e12
        monkeypatch.setattr("inkstream.engine.engine.STUCK_AFTER_SECONDS", 1e-9)
        with talking_to({"held up": held_up, "slow": slow}) as client:
            gate.allow(0)
            with raw_post(client, b'{"prompt": "a"}'):
                wait_until(lambda: gate.blocked)
                health = client.get("/health")
            gate.open()
    assert health.is_success


def test_a_name_defaults_to_the_model_as_it_was_typed(tmp_path):
    folder = tmp_path / "rate=0.1"
    folder.mkdir()
    parsed = parse_models(["org/a@main", "b:8=org/a", str(folder), f"c={folder}"])
    assert parsed == {
        "org/a@main": "org/a@main",
        "b:8": "org/a",
        str(folder): str(folder),
        "c": str(folder),
    }


@pytest.mark.parametrize(
    ("entries", "cause"),
    [(["=a"], "incomplete"), (["a="], "incomplete"), (["a", "a=b"], "two models are named 'a'")],
)
def test_a_bad_list_of_models_is_refused(entries, cause):
    with pytest.raises(InkstreamError, match=cause):
        parse_models(entries)
