"""Both clients against the real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import httpx
import pytest

from inkstream_client import AccessError, Client, InkstreamError, InvalidRequestError, Usage
from tests.client.servers import saying, watched


def test_generate_gives_what_the_model_gives(client, server):
    options = {"seed": 2**64 - 1, "logprobs": 2, "logit_bias": {7: 3.0}, "stop": "zz"}
    expected = server.model.generate("Hello", **options)
    assert asdict(client.generate("Hello", **options)) == asdict(expected)


def test_a_stream_ends_in_the_same_result(client):
    with client.stream([1, 2, 3], logprobs=1, max_new_tokens=9, ignore_eos=True) as stream:
        with pytest.raises(InkstreamError, match="no result until"):
            _ = stream.result
        tokens = list(stream)
    result = stream.result
    assert result.tokens == tokens
    assert result.usage == Usage(prompt_tokens=3, completion_tokens=9, cached_tokens=0)
    assert result == client.generate(
        [1, 2, 3], logprobs=1, max_new_tokens=9, ignore_eos=True, seed=result.seed
    )


def test_line_separators_and_emoji_arrive_whole(client):
    text = "a\u2028b\u2029\x85\r\n\ndata: 👩‍🚀 é"
    with client.stream("\u2028🙂", **saying(text)) as stream:
        assert "".join(token.text for token in stream) == text
    assert stream.result.text == text


def test_a_schema_reaches_the_model(client):
    answer = client.generate("", json_schema={"enum": ["yes"]}, max_new_tokens=50)
    assert json.loads(answer.text) == "yes"


def test_a_stream_is_read_once(client):
    with client.stream("a") as stream:
        assert list(stream)
        with pytest.raises(InkstreamError, match="only once"):
            list(stream)


def test_tokenize_and_back(client, server):
    tokens = client.tokenize("naïve 🙂")
    assert tokens == server.model.tokenizer.encode("naïve 🙂")
    assert client.detokenize(tokens) == "naïve 🙂"


def test_info_and_health(client, server):
    assert asdict(client.info()) == httpx.get(f"{server.url}/info").json()
    assert client.health() is True


def test_threads_can_share_a_client(server):
    with Client(server.url) as client, ThreadPoolExecutor(8) as pool:
        results = pool.map(
            lambda seed: client.generate("a", seed=seed, max_new_tokens=1), range(16)
        )
        assert [result.seed for result in results] == list(range(16))


@pytest.mark.parametrize(
    ("arguments", "param", "words"),
    [
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"max_tokens": 5}, "max_tokens", "did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 600}, "max_new_tokens", "exceed the context of 512"),
        ({"prompt": "\ud800"}, "prompt", "prompt"),
    ],
)
def test_a_refusal_has_the_servers_words(client, arguments, param, words):
    arguments = {"prompt": "a"} | arguments
    with pytest.raises(InvalidRequestError, match=words) as refusal:
        client.generate(**arguments)
    assert (refusal.value.status, refusal.value.param) == (422, param)
    with pytest.raises(InvalidRequestError, match=words), client.stream(**arguments):
        pass


def test_stream_is_not_an_option(client):
    with pytest.raises(TypeError, match="stream is not an option"):
        client.generate("a", stream=True)


def test_the_url_and_the_key_may_come_from_the_environment(connect, monkeypatch):
    with watched(api_keys=("sésame",)) as server:
        monkeypatch.setenv("INKSTREAM_URL", f"{server.url}/")
        with pytest.raises(AccessError, match="needs an API key"):
            connect().info()
        monkeypatch.setenv("INKSTREAM_API_KEY", "sésame\n")
        assert connect().info().model == "tiny"
        with pytest.raises(AccessError, match="key is wrong"):
            connect(api_key="other").info()


def test_bad_settings_are_refused_without_showing_the_key(connect, server):
    with pytest.raises(ValueError, match="must begin with http"):
        connect(server.url.removeprefix("http://"))
    with pytest.raises(ValueError, match="line break") as refusal:
        connect(server.url, api_key="top\nsecret")
    assert "secret" not in str(refusal.value)
