"""Speculative decoding saves steps, and changes nothing else."""

from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inkstream import GenerateOptions
from inkstream.engine.request import Submission
from inkstream.errors import RequestError
from tests.support.backends import Watched, random_ids
from tests.support.models import tiny_model
from tests.support.serving import wait_until
from tests.support.speculation import eager_drafts, spoil_drafts

FEW_TOKENS = {"logit_bias": {1: 21, 2: 20, 3: 18}, "max_new_tokens": 90}
PERSON = {
    "type": "object",
    "properties": {
        "occupation": {"enum": ["carpenter", "astronomer"]},
        "nickname": {"type": "string", "maxLength": 12},
    },
    "required": ["occupation", "nickname"],
}
OPTIONS = {
    "plain": {},
    "greedy": {"temperature": 0},
    "filters": {"top_k": 20, "top_p": 0.9, "min_p": 0.02, "logprobs": 3},
    "stop": {**FEW_TOKENS, "stop": '##"#'},
    "stop token": {**FEW_TOKENS, "stop_token_ids": [3], "min_new_tokens": 20},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 2},
    "no repeats": {"temperature": 0, "no_repeat_ngram_size": 2},
    "schema": {"json_schema": PERSON, "ignore_eos": False, "logprobs": 1},
    "regex": {"regex": "(ab|c{3,}d)+", "presence_penalty": 1},
}


def options_of(name, seed=0):
    return GenerateOptions(
        **{"seed": seed, "max_new_tokens": 60, "ignore_eos": True} | OPTIONS[name]
    )


def outcome(completion):
    return completion.tokens, completion.finish_reason


@pytest.fixture(scope="module", params=[16, 8])
def pair(request):
    """The same model without speculation, and with it."""
    asked = {"device": "cpu", "precision": request.param}
    with eager_drafts(), tiny_model(speculation="off", **asked) as off, tiny_model(**asked) as on:
        yield off, on


@pytest.mark.parametrize("length", [3, 470], ids=["short", "sliding"])
@pytest.mark.parametrize("name", OPTIONS)
def test_answers_are_the_same_in_fewer_steps(pair, name, length):
    prompt, options = random_ids(length), options_of(name)
    answers, steps = [], []
    for model in pair:
        before = model.engine.stats().steps
        first = model.generate(prompt, options)
        steps.append(model.engine.stats().steps - before)
        history = prompt + [token.id for token in first.tokens]  # its pages are in the prefix cache
        answers.append([*map(outcome, [first, model.generate(history, options)])])
    assert answers[1] == answers[0]
    assert steps[1] < steps[0] * (0.6 if length == 3 else 1)


@settings(max_examples=25)
@given(
    requests=st.lists(
        st.tuples(st.sampled_from([*OPTIONS]), st.integers(1, 40), st.none() | st.integers(0, 30)),
        min_size=1,
        max_size=5,
    ),
    spoilt=st.sampled_from([0, 0.3, 1]),
    pages=st.integers(9, 14),
)
def test_any_draft_leaves_answers_alone_through_cancellation_and_preemption(
    pair, requests, spoilt, pages
):
    """Some requests are cancelled between two steps of the copy, and the pool is too small."""
    futures, copy_steps = [], count()

    def cancel_those_due():
        step = next(copy_steps)
        for future, (*_, due) in zip(futures, requests, strict=False):
            if due == step:
                future.cancel()

    def wrap(backend):
        return Watched(spoil_drafts(backend, spoilt, meanwhile=cancel_those_due), pages)

    off, calls = pair[0], [(random_ids(n), options_of(name, n)) for name, n, _ in requests]
    with tiny_model(device="cpu", precision=off.engine.backend.precision, wrap=wrap) as model:
        futures += [model.engine.submit(*call, cache_scope="") for call in calls]
        wait_until(lambda: all(future.done() for future in futures))
        wait_until(lambda: model.engine.stats().pages_used == 0)
    for future, call in zip(futures, calls, strict=True):
        assert future.cancelled() or outcome(future.result()) == outcome(off.generate(*call))


def test_more_sequences_may_be_running_than_a_step_of_the_copy_holds(pair):
    """One that has lost its seat goes on, and shared pages let the three fit a pool for two."""
    prompt, options, late = random_ids(400), options_of("plain"), []

    def arrive(_):
        if not late:
            late.append(model.engine.submit(prompt, options, cache_scope=""))

    with tiny_model(device="cpu", precision=pair[0].engine.backend.precision, max_batch=2) as model:
        call = [Submission(prompt), Submission(prompt, arrive)]
        futures = model.engine.submit_all(call, options, cache_scope="")
        answers = [outcome(each.result()) for each in futures] + [outcome(late[0].result())]
    assert answers == [outcome(pair[0].generate(prompt, options))] * 3


def test_a_request_fails_at_the_same_token_with_drafts(pair):
    options = GenerateOptions(seed=1, regex="[ab]{30}", no_repeat_ngram_size=3, max_new_tokens=30)
    shown = [[], []]
    for model, tokens in zip(pair, shown, strict=True):
        with pytest.raises(RequestError, match="leaves no token"):
            model.engine.submit([1], options, tokens.append).result()
    assert shown[0] == shown[1] != []


def test_forced_tokens_are_drafted_without_the_copy(pair):
    text, copy_steps = "The quick brown fox", []
    with tiny_model(device="cpu") as model:
        spoil_drafts(model.engine.backend, 1, meanwhile=lambda: copy_steps.append(1))
        model.engine.backend.speculation.copy = None
        assert model.generate([1], regex=text, max_new_tokens=40).text == text
        meter = model.engine.meter
        assert (model.engine.stats().steps, copy_steps) == (4, [])
        assert meter.drafted_tokens == meter.accepted_drafts == len(text) - 3


def test_wrong_drafts_are_counted_but_not_as_accepted(pair):
    with tiny_model(device="cpu", wrap=lambda backend: spoil_drafts(backend, 0.5)) as model:
        tokens = model.generate([1], options_of("plain")).tokens
        meter, steps = model.engine.meter, model.engine.stats().steps
    assert len(tokens) == meter.generated_tokens == steps + meter.accepted_drafts
    assert 0 < meter.accepted_drafts < meter.drafted_tokens
