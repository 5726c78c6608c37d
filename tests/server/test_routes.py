"""The tokenizer and status routes."""

import json
from importlib.metadata import version

import pytest
from tokenizers.processors import TemplateProcessing

from inkstream import GenerateOptions
from tests.support.http import error_of, talking_to
from tests.support.models import END_OF_TEXT, tiny_model


@pytest.fixture(scope="module")
def client(gpt2):
    with talking_to(gpt2) as client:
        yield client


@pytest.mark.parametrize(
    ("text", "ids"),
    [("", []), ("Hello world<|endoftext|>", [15496, 995, 50256]), (" the" * 3000, [262] * 3000)],
    ids=["empty", "special", "beyond-the-context"],
)
def test_text_goes_to_ids_and_back(client, text, ids):
    assert client.post("/tokenize", json={"prompt": text}).json() == {"tokens": ids}
    assert client.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}


def test_special_tokens_are_added_as_generate_adds_them_unless_declined():
    with tiny_model(chat_template="{{ messages }}") as model, talking_to(model) as client:
        begin = ("<|endoftext|>", END_OF_TEXT)
        model.tokenizer.raw.post_processor = TemplateProcessing(f"{begin[0]} $A", None, [begin])
        body = {"prompt": "A"}
        assert client.post("/tokenize", json=body).json()["tokens"] == [END_OF_TEXT, 32]
        assert client.post("/generate", json=body).json()["usage"]["prompt_tokens"] == 2
        body["add_special_tokens"] = False
        assert client.post("/tokenize", json=body).json()["tokens"] == [32]
        assert client.get("/tokenizer_info").json() == {
            "eos_token": "<|endoftext|>",
            "bos_token": "<|endoftext|>",
            "chat_template": "{{ messages }}",
        }


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *(("/tokenize", {"prompt": bad}) for bad in ("\ud800", [1], None)),
        ("/tokenize", {"text": "a"}),
        *(("/detokenize", {"tokens": [bad]}) for bad in (50257, -1, 2**70, True, "3")),
    ],
    ids=ascii,
)
def test_bad_input_is_refused_by_name(client, path, body):
    assert error_of(client.post(path, content=json.dumps(body)), 422)["param"] in body


def test_an_unknown_path_or_method_has_the_usual_error(client):
    error = error_of(client.get("/nowhere"), 404)
    assert error["type"] == "not_found_error"
    assert "POST /v1/chat/completions" in error["message"]
    response = client.get("/generate")
    error_of(response, 405)
    assert response.headers["Allow"] == "POST"


def test_the_docs_describe_every_option(client):
    assert "/openapi.json" in client.get("/docs").text
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    fields = schemas["GenerateBody"]["properties"]
    assert all(fields[name]["description"] for name in ["prompt", *GenerateOptions.model_fields])


def test_info_reports_what_is_running(any_backend):
    with tiny_model(max_batch=3, max_queue=5, **any_backend) as model, talking_to(model) as client:
        info = client.get("/info").json()
    expected = {"model": "tiny", "context_length": 512, "version": version("inkstream")}
    assert info.items() >= (expected | any_backend | {"backend": model.engine.backend.name}).items()
    limits = {"max_batch": 3, "max_queue": 5, "kv_cache_tokens": 3 * 512}
    assert info["limits"].items() >= limits.items()


def test_a_stopped_engine_is_503():
    with tiny_model() as model, talking_to(model) as client:
        assert client.get("/health").json() == {"status": "ok"}
        model.close()
        error_of(client.get("/health"), 503)
        error_of(client.post("/generate", json={"prompt": "a", "stream": True}), 503)
