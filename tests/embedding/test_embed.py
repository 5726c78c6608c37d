"""`embed` on tiny random models: the engine, the limits and the errors."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from inkstream import LanguageModel, load
from inkstream.backends.choice import create_backend
from inkstream.backends.cost import StepCost
from inkstream.backends.cpu import speculation
from inkstream.embedding import EmbedOptions
from inkstream.engine.engine import Engine
from inkstream.errors import (
    ContextLengthError,
    DeviceError,
    EngineError,
    QueueFullError,
    RequestError,
)
from inkstream.language_model import ModelCard
from inkstream.text.tokenizer import Tokenizer
from tests.support.backends import Watched, assert_close
from tests.support.embedding import (
    LIMIT,
    POOLING,
    expected_vector,
    save_embedder,
    text_ids,
    tiny_embedder,
)
from tests.support.models import END_OF_TEXT, VOCABULARY, byte_tokenizer, tiny_model

TEXTS = [text_ids(length, seed=length) for length in (LIMIT, 1, 2, 17, 200, 64, 129, 5, 31)]
PLAIN = EmbedOptions()


def embedder(kind="bert", wrap=Watched, max_queue=None, change=dict, **settings):
    _, spec, weights = tiny_embedder(kind)
    backend = wrap(create_backend(spec, change(weights), **settings))
    engine = Engine(backend, Tokenizer(byte_tokenizer(), VOCABULARY), max_queue)
    return LanguageModel("tiny", engine, ModelCard(pooling=spec.pooling))


class Gated(Watched):
    """Each step waits for a permit."""

    def __init__(self, backend, **capacity):
        super().__init__(backend, **capacity)
        self.permits, self.waiting = threading.Semaphore(0), threading.Event()

    def launch(self, step):
        self.waiting.set()
        assert self.permits.acquire(timeout=30)
        return super().launch(step)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_embedder(folder)
    with load(folder) as loaded:
        yield loaded


@pytest.mark.parametrize("kind", POOLING)
def test_vectors_match_transformers(kind, any_backend):
    with embedder(kind, **any_backend) as model:
        vectors = torch.from_numpy(model.embed(TEXTS))
    expected = torch.stack([expected_vector(kind, ids) for ids in TEXTS])
    lengths = expected.norm(dim=1, keepdim=True)
    assert_close(vectors * lengths, expected, any_backend["precision"])


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_a_vector_has_the_same_bits_under_any_load(kind, tuned_backend):
    texts = [*TEXTS, *(TEXTS[0][:length] for length in (16, 40, 299))]  # prefixes are shared
    with embedder(kind, threads=1, **tuned_backend) as model:
        alone = np.concatenate([model.embed([ids]) for ids in texts])

    def few_pages(backend):
        return Watched(backend, pages=24)

    with (
        embedder(kind, few_pages, threads=2, **tuned_backend) as model,
        ThreadPoolExecutor() as pool,
    ):
        orders = [np.random.default_rng(seed).integers(len(texts), size=40) for seed in range(4)]
        batches = pool.map(lambda order: model.embed([texts[index] for index in order]), orders)
        for order, vectors in zip(orders, batches, strict=True):
            assert np.array_equal(vectors, alone[order])
        assert max(map(len, model.engine.backend.steps)) > 2


def test_a_decoder_reuses_a_prefix_and_an_encoder_does_not():
    for kind, rows in [("qwen3", 200 + 8), ("bert", 2 * 200)]:
        with embedder(kind) as model:
            assert np.array_equal(model.embed([TEXTS[4]]), model.embed([TEXTS[4]]))
            assert model.engine.backend.rows == rows


def test_no_texts_give_no_vectors_and_a_string_is_one_text(model):
    assert model.embed([]).shape == (0, 48)
    assert np.array_equal(model.embed("one text"), model.embed(["one text"]))


def test_a_text_that_is_too_long_is_refused_by_its_index(model):
    assert model.embed(["a" * (LIMIT - 2)]).shape == (1, 48)
    with pytest.raises(ContextLengthError, match=r"^input\[1\] .* 301 tokens.* 300") as refusal:
        model.embed(["", "a" * (LIMIT - 1)])
    assert refusal.value.param == "input"
    with pytest.raises(ContextLengthError, match=r"^input\[0\] is too long: over \d{4} tokens"):
        model.embed(["a" * 10**8])


def test_truncation_keeps_the_start_and_the_closing_token(model):
    text = "the quick brown fox " * 10**6
    ids = model.tokenizer.encode(text[:1000])
    cut = model.embed([text, ids], truncate=True)
    assert ids[-1] == END_OF_TEXT
    assert np.array_equal(cut, model.embed([text[: LIMIT - 2]] * 2))


def test_fewer_dimensions_are_normalised_again(model):
    (whole,), (cut,) = model.embed(["text"]), model.embed(["text"], dimensions=8)
    np.testing.assert_allclose(cut, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["", None], {}, r"input\[1\] must be text or a list of token ids, not NoneType"),
        ([[]], {}, r"input\[0\] has no tokens"),
        (["", [END_OF_TEXT, 999, END_OF_TEXT]], {}, r"input\[1\] has token id 999"),
        (["\ud800"], {}, r"input\[0\] is not valid Unicode"),
        ([""], {"dimensions": 49}, "vectors have 48"),
        ([""], {"prompt_name": "query"}, "no prompt 'query'"),
    ],
)
def test_bad_input_is_refused(model, texts, options, message):
    with pytest.raises(RequestError, match=message):
        model.embed(texts, **options)


@pytest.mark.parametrize(("kind", "opening"), [("bert", [END_OF_TEXT]), ("qwen3", [])])
def test_ids_must_have_the_tokenizers_special_tokens(tmp_path, kind, opening):
    save_embedder(tmp_path, kind)
    with load(tmp_path, precision=32) as model:
        for text in ("", "a text"):
            assert np.array_equal(model.embed([model.tokenizer.encode(text)]), model.embed(text))
        unopened = [[5, END_OF_TEXT], [END_OF_TEXT]] if opening else []
        for ids in [[5], [*opening, 5], [5, END_OF_TEXT, END_OF_TEXT, 5], *unopened]:
            with pytest.raises(RequestError, match=rf"^input\[1\] .*\.\.\., {END_OF_TEXT}\]"):
                model.embed(["", ids], truncate=True)


def test_a_text_that_the_kv_cache_cannot_hold_is_refused():
    with embedder(wrap=lambda backend: Watched(backend, pages=2)) as model:
        model.embed([text_ids(32)])
        with pytest.raises(ContextLengthError, match="kv_cache_mb"):
            model.embed([text_ids(33)], truncate=True)


def test_a_model_refuses_the_other_job(model):
    for job in (model.generate, model.stream, model.chat, model.stream_chat):
        with pytest.raises(RequestError, match="is an embedding model") as refusal:
            job("Hello")
        assert refusal.value.param == "model"
    with tiny_model() as writer, pytest.raises(RequestError, match="cannot embed"):
        writer.embed(["Hello"])


def test_it_has_no_precision_4_and_makes_no_draft(monkeypatch):
    with pytest.raises(DeviceError, match="an embedding model has no precision 4"):
        embedder(device="cpu", precision=4)
    monkeypatch.setattr(speculation, "CACHED_BYTES", 0)  # as if the model were large
    with embedder("qwen3", device="cpu") as model:
        assert model.engine.backend.speculation is None


@pytest.mark.parametrize(("row_cost", "stuck"), [(1, True), (10**12, False)])
def test_a_text_far_beyond_a_steps_budget_runs_whole_and_is_given_time(
    monkeypatch, row_cost, stuck
):
    monkeypatch.setattr("inkstream.engine.engine.STUCK_AFTER_SECONDS", 1e-9)
    cost = StepCost(budget=10, row=row_cost)
    with embedder(wrap=lambda backend: Gated(backend, cost=cost)) as model:
        backend, future = model.engine.backend, model.embedder.submit(TEXTS[:1] * 2, PLAIN)
        assert backend.waiting.wait(30)
        assert model.engine.stuck == stuck
        backend.permits.release(2)
        future.result()
        assert backend.steps == [[LIMIT], [LIMIT]]


def test_a_large_call_takes_few_places_and_can_be_cancelled():
    with embedder(wrap=Gated, max_batch=8, max_queue=0) as model:
        backend, submit = model.engine.backend, model.embedder.submit
        futures = [submit([TEXTS[3]] * 1000, PLAIN) for _ in range(4)]
        with pytest.raises(QueueFullError):
            submit([TEXTS[3]], PLAIN)
        assert backend.waiting.wait(30)
        assert all(future.cancel() for future in futures)
        backend.permits.release(100)
        assert submit([TEXTS[3]] * 50, PLAIN).result().prompt_tokens == 50 * 17
        assert backend.rows <= (8 + 50) * 17
    assert model.engine.meter.generated_tokens == 0


def test_a_short_call_does_not_wait_for_a_long_one():
    with embedder(wrap=Gated) as model:
        long = model.embedder.submit([TEXTS[4]] * 100, PLAIN)
        short = model.embedder.submit([TEXTS[3]], PLAIN)
        model.engine.backend.permits.release(3)
        assert short.result(timeout=30).vectors.shape == (1, 48)
        assert long.cancel()
        model.engine.backend.permits.release(100)


def test_closing_the_model_fails_a_call_that_is_under_way():
    with embedder() as model:
        future = model.embedder.submit([TEXTS[0]] * 10**5, PLAIN)
    with pytest.raises(EngineError, match="shut down"):
        future.result(timeout=30)


def test_a_vector_that_is_not_finite_fails_its_own_call_alone():
    def spoil(weights):
        table = weights["position_embedding.weight"].clone()
        table[20] = torch.nan
        return weights | {"position_embedding.weight": table}

    with embedder(change=spoil) as model:
        bad, good = (model.embedder.submit([text_ids(length)], PLAIN) for length in (21, 20))
        with pytest.raises(EngineError, match="not finite"):
            bad.result()
        assert np.array_equal(good.result().vectors, model.embed([text_ids(20)]))
        assert np.isfinite(model.embed([text_ids(3)])).all()
