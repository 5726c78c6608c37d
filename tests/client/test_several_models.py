"""Both clients against a server with several models."""

import pytest

from inkstream_client import InvalidRequestError, ModelEntry
from tests.support.chat import chat_model
from tests.support.models import VARIANTS, tiny_model
from tests.support.serving import serving

MARKER = "<|im_end|>"


@pytest.fixture(scope="module")
def models(embedder):
    with tiny_model(VARIANTS["llama"]) as plain, chat_model() as talk:
        yield {"plain": plain, "talk": talk, "find": embedder}


@pytest.fixture(scope="module")
def url(models):
    with serving(models) as url:
        yield url


@pytest.mark.parametrize(
    ("default", "named", "chosen"),
    [
        (None, None, "plain"),
        (None, "talk", "talk"),
        ("talk", None, "talk"),
        ("talk", "plain", "plain"),
    ],
)
def test_a_call_goes_to_its_own_model_or_else_to_the_clients(
    connect, url, models, default, named, chosen
):
    client, model = connect(url, model=default), models[chosen]
    expected = model.generate("a", seed=1).text
    assert client.generate("a", seed=1, model=named).text == expected
    with client.stream("a", seed=1, model=named) as stream:
        assert "".join(token.text for token in stream) == expected
    ids = client.tokenize(MARKER, model=named)
    assert ids == model.tokenizer.encode(MARKER)
    assert client.detokenize(ids, model=named) == MARKER
    info = client.info(model=named)
    assert (info.model, info.models[1]) == (chosen, ModelEntry("talk", ["generate", "chat"]))


@pytest.mark.parametrize(("name", "status"), [("plain", 400), ("unknown", 404)])
def test_the_wrong_model_is_an_invalid_request(connect, url, name, status):
    with pytest.raises(InvalidRequestError, match="'talk'") as refusal:
        connect(url).chat("a", model=name)
    assert (refusal.value.status, refusal.value.param) == (status, "model")


def test_embed_gives_the_librarys_vectors(connect, url, embedder):
    client, texts = connect(url), ("a", "b" * 1000, embedder.tokenizer.encode("c"))
    options = {"truncate": True, "dimensions": 9}
    assert client.embed(texts, **options) == embedder.embed(texts, **options).tolist()
    assert client.embed("a text", model="find") == embedder.embed("a text").tolist()
    with pytest.raises(InvalidRequestError, match=r"input\[1\] is too long"):
        client.embed(texts)
