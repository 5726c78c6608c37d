"""The engine and `LanguageModel`: what a request gets, and how it ends."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from inkstream import GenerateOptions, generate
from inkstream.engine import engine
from inkstream.errors import EngineError, QueueFullError, RequestError
from tests.support.backends import (
    TOLERANCES,
    Watched,
    constant_backend,
    model_on,
    random_ids,
    scripted_backend,
)
from tests.support.models import END_OF_TEXT, TINY, VOCABULARY, random_gpt, tiny_model
from tests.support.serving import Gate, wait_until

SHORT = replace(TINY, max_positions=48)
ENDLESS = GenerateOptions(max_new_tokens=10**9, ignore_eos=True)


@pytest.fixture(scope="module")
def model(any_backend):
    with tiny_model(SHORT, **any_backend) as model:
        yield model


def assert_logprobs_of_the_module(tokens, ids, precision):
    """`tokens` are the last of `ids`, and each follows the newest ids that fit the context."""
    module = random_gpt(SHORT).requires_grad_(False)
    for place, token in enumerate(tokens, len(ids) - len(tokens)):
        expected = module(torch.tensor([ids[:place][-48:]]))[0, -1].log_softmax(0)
        assert token.id == ids[place]
        for each in [token, *token.top_logprobs]:
            slack = 4 * TOLERANCES[precision].atol
            assert each.logprob == pytest.approx(expected[each.id].item(), abs=slack)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("length", [1, 40, 48, 70])
def test_each_token_follows_the_newest_window(model, length, use_cache):
    prompt = random_ids(length)
    tokens = model.generate(prompt, logprobs=2, seed=1, ignore_eos=True, use_cache=use_cache).tokens
    assert len(tokens) == 16
    ids = prompt + [token.id for token in tokens]
    assert_logprobs_of_the_module(tokens, ids, model.engine.backend.precision)


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_a_prompt_is_scored_whole_even_when_it_is_cached(model, new_tokens):
    prompt, scores = random_ids(47), []
    model.generate(prompt, max_new_tokens=1)
    options = GenerateOptions(max_new_tokens=new_tokens, logprobs=1)
    future = model.engine.submit(prompt, options, on_prompt_token=scores.append, cache_scope="")
    assert (len(future.result().tokens), len(scores)) == (new_tokens, 46)
    assert_logprobs_of_the_module(scores, prompt, model.engine.backend.precision)


def test_the_reference_engine_samples_as_generate_does():
    prompt = random_ids(40)
    options = GenerateOptions(seed=3, top_p=0.9, presence_penalty=1, ignore_eos=True)
    expected = generate(random_gpt(SHORT), torch.tensor([prompt] * 2), options)[:, 40:]
    with tiny_model(SHORT, precision=32) as model:
        choices = [model.engine.submit(prompt, options, choice=n).result() for n in range(2)]
    assert [[token.id for token in each.tokens] for each in choices] == expected.tolist()


def test_a_drawn_seed_replays_the_answer(model):
    first, second = model.generate("Hi"), model.generate("Hi")
    assert first.seed != second.seed
    assert 0 <= first.seed < 2**53
    assert model.generate("Hi", seed=first.seed) == first


def test_an_empty_prompt_starts_from_the_beginning_token(model):
    expected = model.generate([END_OF_TEXT], seed=0)
    assert model.generate("", seed=0) == model.generate([], seed=0) == expected


def test_many_threads_share_one_model(model):
    def answer(seed):
        return model.generate(random_ids(1 + seed % 15), seed=seed).text

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(16))) == list(map(answer, range(16)))


@pytest.mark.parametrize(
    ("fields", "reason", "texts"),
    [
        ({}, "eos", ["A", ""]),
        ({"max_new_tokens": 2}, "eos", ["A", ""]),
        ({"max_new_tokens": 1}, "length", ["A"]),
        ({"max_new_tokens": 0}, "length", []),
        ({"max_new_tokens": 3, "ignore_eos": True}, "length", ["A", "", "B"]),
        ({"stop": "B", "max_new_tokens": 3, "ignore_eos": True}, "stop", ["A", "", ""]),
        ({"stop": "AB"}, "eos", ["", "A"]),
        ({"on_token": lambda _: False}, "stop", ["A"]),
    ],
)
def test_how_a_generation_ends(fields, reason, texts):
    a, b = 32, 33
    with model_on(scripted_backend([a, END_OF_TEXT, b])) as model:
        completion = model.generate("xyz", **fields)
    assert completion.finish_reason == reason
    assert [token.text for token in completion.tokens] == texts
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (3, len(texts))


def test_a_stream_gives_the_same_tokens_and_closing_it_frees_the_pages(model):
    assert list(model.stream("Hi", seed=2)) == model.generate("Hi", seed=2).tokens
    stream = model.stream("Hi", ENDLESS)
    next(stream)
    assert model.engine.stats().pages_used
    stream.close()
    wait_until(lambda: not model.engine.stats().pages_used)


def test_a_failing_callback_fails_only_its_own_request(model):
    expected = model.generate("Hi", seed=2)
    bystander = model.engine.submit(model.tokenizer.encode("Hi"), GenerateOptions(seed=2))
    with pytest.raises(ZeroDivisionError):
        model.generate("Ho", on_token=lambda _: 1 / 0)
    assert bystander.result() == expected
    wait_until(lambda: not model.engine.stats().pages_used)


def test_logits_that_are_not_finite_fail_the_request_and_not_the_engine(any_backend):
    with model_on(constant_backend(torch.full([VOCABULARY], math.nan), **any_backend)) as model:
        for _ in range(2):
            with pytest.raises(EngineError, match="not finite"):
                list(model.stream("Hi"))


def test_a_request_that_cannot_fit_the_pool_alone_is_refused(any_backend):
    with tiny_model(wrap=lambda backend: Watched(backend, pages=2), **any_backend) as model:
        assert len(model.generate([1] * 30, max_new_tokens=3, ignore_eos=True).tokens) == 3
        for length, new_tokens, param in [(30, 4, "max_new_tokens"), (33, 1, "prompt")]:
            with pytest.raises(RequestError, match="--kv-cache-mb") as refusal:
                model.generate([1] * length, max_new_tokens=new_tokens)
            assert refusal.value.param == param


def test_the_queue_is_bounded_and_a_cancellation_makes_room(any_backend):
    with tiny_model(max_batch=2, max_queue=1, **any_backend) as model:
        futures = [model.engine.submit([1], ENDLESS) for _ in range(3)]
        with pytest.raises(QueueFullError):
            model.generate("Hi")
        futures[0].cancel(), futures[2].cancel()
        assert model.generate("Hi", ignore_eos=True).finish_reason == "length"


def test_closing_fails_what_is_unfinished_and_refuses_more(any_backend):
    with tiny_model(max_batch=1, **any_backend) as model:
        futures = [model.engine.submit([1], ENDLESS) for _ in range(2)]
    assert all(isinstance(future.exception(0), EngineError) for future in futures)
    with pytest.raises(EngineError, match="shut down"):
        model.generate("Hi")


def test_a_back_end_that_raises_fails_everyone_and_is_logged(caplog):
    with model_on(scripted_backend([1, 2])) as model:
        for _ in range(2):
            with pytest.raises(EngineError, match="has failed"):
                model.generate("Hi")
        assert not model.engine.healthy
    assert "StopIteration" in caplog.text


def test_a_stuck_step_is_unhealthy_but_idling_is_not(monkeypatch):
    monkeypatch.setattr(engine, "STUCK_AFTER_SECONDS", 0)
    gate = Gate()
    with tiny_model(wrap=gate.around) as model:
        assert model.engine.healthy
        gate.allow(0)
        model.engine.submit([1], GenerateOptions())
        wait_until(lambda: not model.engine.healthy)
        gate.open()
        wait_until(lambda: model.engine.healthy)
