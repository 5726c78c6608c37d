"""The engine and `LanguageModel`: what a request gets, and how it ends."""

import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

from inkstream import GenerateOptions, generate
from inkstream.engine import engine
from inkstream.engine.request import Submission
from inkstream.errors import ContextLengthError, EngineError, QueueFullError, RequestError
from tests.support.backends import (
    TOLERANCES,
    Watched,
    constant_backend,
    model_on,
    random_ids,
    scripted_backend,
)
from tests.support.models import END_OF_TEXT, TINY, VOCABULARY, random_gpt, tiny_model
from tests.support.serving import PATIENCE_SECONDS, Gate, wait_until

SHORT = replace(TINY, max_positions=48)
ENDLESS = GenerateOptions(max_new_tokens=10**9, ignore_eos=True)
SHOWN = {"skip_special_tokens": False, "ignore_eos": True}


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
    scoring = Submission(prompt, on_prompt_token=scores.append)
    (future,) = model.engine.submit_all([scoring], options, cache_scope="")
    assert (len(future.result().tokens), len(scores)) == (new_tokens, 46)
    assert_logprobs_of_the_module(scores, prompt, model.engine.backend.precision)


def test_the_reference_engine_samples_as_generate_does():
    prompt = random_ids(40)
    options = GenerateOptions(seed=3, top_p=0.9, presence_penalty=1, ignore_eos=True)
    expected = generate(random_gpt(SHORT), torch.tensor([prompt] * 2), options)[:, 40:]
    with tiny_model(SHORT, precision=32) as model:
        futures = model.engine.submit_all([Submission(prompt, choice=n) for n in range(2)], options)
        choices = [future.result() for future in futures]
    assert [[token.id for token in each.tokens] for each in choices] == expected.tolist()


def test_a_drawn_seed_replays_the_answer(model):
    first, second = model.generate("Hi"), model.generate("Hi")
    assert first.seed != second.seed
    assert 0 <= first.seed < 2**53
    assert model.generate("Hi", seed=first.seed) == first


def test_a_seed_of_minus_one_is_drawn_anew(model):
    first, second = (model.generate("Hi", seed=-1) for _ in range(2))
    assert 0 <= first.seed != second.seed >= 0


@pytest.mark.parametrize(("token", "reason"), [(END_OF_TEXT, "eos"), (7, "stop")])
def test_no_token_ends_an_answer_before_its_minimum(model, token, reason):
    answer = model.generate("Hi", logit_bias={token: 100}, stop_token_ids=[7], min_new_tokens=5)
    assert (len(answer.tokens), answer.finish_reason) == (6, reason)


def test_with_overflow_stop_an_answer_ends_with_the_context(model):
    answer = model.generate([1] * 40, ENDLESS, overflow="stop")
    assert (len(answer.tokens), answer.finish_reason) == (8, "length")
    with pytest.raises(ContextLengthError, match="prompt is too long"):
        model.generate([1] * 48, overflow="stop")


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
        ({"stop": "<|endoftext|>", "ignore_eos": True}, "stop", ["A", ""]),
        ({"stop": "A<|end", "ignore_eos": True}, "stop", ["", ""]),
        ({"stop": "text|>B", "ignore_eos": True}, "stop", ["A", "", ""]),
        ({"stop": "AB", "ignore_eos": True}, "stop", ["", "", ""]),
        ({"stop": "text|>B", **SHOWN}, "stop", ["A", "<|endof", ""]),
        ({"max_new_tokens": 3, **SHOWN}, "length", ["A", "<|endoftext|>", "B"]),
        ({"skip_special_tokens": False}, "eos", ["A", ""]),
        ({"stop_token_ids": [33], "ignore_eos": True}, "stop", ["A", "", ""]),
        ({"stop": ["", "A"], "min_new_tokens": 1}, "eos", ["", "A"]),
        ({"stop": "", "max_new_tokens": 1.0, "top_k": -1}, "length", ["A"]),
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
            with pytest.raises(RequestError, match="kv_cache_mb") as refusal:
                model.generate([1] * length, max_new_tokens=new_tokens)
            assert refusal.value.param == param


def test_the_queue_is_bounded_and_a_cancellation_makes_room(any_backend):
    with tiny_model(max_batch=2, max_queue=1, **any_backend) as model:
        futures = [model.engine.submit([1], ENDLESS) for _ in range(3)]
        with pytest.raises(QueueFullError):
            model.generate("Hi")
        futures[0].cancel(), futures[2].cancel()
        assert model.generate("Hi", ignore_eos=True).finish_reason == "length"


def test_a_place_is_free_as_soon_as_its_result_can_be_seen():
    with model_on(scripted_backend([1] * 9)) as model:
        model.engine.max_queue, forget, seen = 0, model.engine._forget, threading.Event()
        model.engine._forget = lambda future: seen.wait(PATIENCE_SECONDS) and forget(future)
        gate = Gate()
        gate.around(model.engine.backend), gate.allow(0)
        first = model.engine.submit([1], GenerateOptions(max_new_tokens=1))
        gate.open(), first.result()
        try:
            second = model.engine.submit([1], GenerateOptions(max_new_tokens=1))
        finally:
            seen.set()
        assert second.result().finish_reason == "length"


def test_a_client_that_fills_the_queue_cannot_shut_another_out_of_its_share():
    with tiny_model(max_batch=2, max_queue=2) as model:
        submit = partial(model.engine.submit, [1], ENDLESS)
        for client in "aaaabb":
            submit(client=client)
        for client in "ab":
            with pytest.raises(QueueFullError):
                submit(client=client)


@pytest.mark.parametrize("ending", ["length", "error", "cancelled"])
def test_matchers_live_only_while_their_sequences_run(ending):
    alive, most = weakref.WeakSet(), []

    class Matcher:
        complete = False

        def start(self):
            alive.add(matcher := Matcher())
            most.append(len(alive))
            return matcher

        def mask(self):
            return None

        def accept(self, token):
            if ending == "error":
                raise RequestError("refused")

    options = ENDLESS if ending == "cancelled" else GenerateOptions(ignore_eos=True)
    gc.disable()
    try:
        with tiny_model(max_batch=4) as model:
            futures = model.engine.submit_all([Submission([1])] * 20, options, constraint=Matcher())
            if ending == "cancelled":
                wait_until(lambda: len(alive) == 4)
                for future in reversed(futures):
                    future.cancel()
            wait_until(lambda: all(future.done() for future in futures) and not alive)
    finally:
        gc.enable()
    assert max(most) == 4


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
