"""A sequence that outgrows LongRoPE's original context is computed anew, as in transformers."""

import pytest
import torch

from inkstream import GenerateOptions
from inkstream.backends.choice import create_backend
from tests.engine.test_reproducibility import Overlapped, answers, together
from tests.support.backends import Watched, assert_close, model_on, random_ids
from tests.support.families import tiny_long_rope
from tests.support.serving import Gate
from tests.support.speculation import eager_drafts

SWITCH = 48
TEXT = random_ids(500)
OPTIONS = GenerateOptions(seed=1, max_new_tokens=20, logprobs=1, ignore_eos=True)
REQUESTS = [(TEXT[:length], OPTIONS) for length in (20, 37, 47, 48, 49, 70)]


def start(backend_settings, wrap=Watched, speculation="off", **limits):
    _, spec, weights = tiny_long_rope(SWITCH)
    gate, backend = (
        Gate(),
        create_backend(spec, weights, speculation=speculation, **backend_settings),
    )
    model = model_on(gate.around((Watched if backend.asynchronous else wrap)(backend, **limits)))
    model.gate = gate
    return model


@pytest.mark.parametrize("length", [37, 48, 49, 500], ids=["crossing", "last", "long", "sliding"])
def test_each_token_has_the_logprob_that_transformers_gives_it(any_backend, length):
    oracle, spec, _ = tiny_long_rope(SWITCH)
    with start(any_backend) as model:
        tokens = model.generate(TEXT[:length], OPTIONS).tokens
    ids, expected = TEXT[:length], []
    for token in tokens:
        logits = oracle(torch.tensor([ids[-spec.context :]])).logits[0, -1]
        expected.append(logits.log_softmax(-1)[token.id])
        ids = [*ids, token.id]
    ours = torch.tensor([token.logprob for token in tokens])
    assert_close(ours, torch.stack(expected), any_backend["precision"])


@pytest.fixture(scope="module")
def alone(tuned_backend):
    with start(tuned_backend) as model:
        return answers(model.engine.submit(*request).result() for request in REQUESTS)


@pytest.mark.parametrize(
    "load", [{}, {"chunk_tokens": 7}, {"pages": 7}, {"wrap": Overlapped}], ids=lambda x: str([*x])
)
def test_the_bits_are_the_same_under_load_with_a_cold_and_a_warm_cache(tuned_backend, alone, load):
    with start(tuned_backend, **load) as model:
        for _ in range(2):
            assert answers(together(model, REQUESTS, cache_scope="")) == alone


def test_the_bits_are_the_same_without_the_cache(tuned_backend, alone):
    with start(tuned_backend) as model:
        assert model.generate(REQUESTS[1][0], OPTIONS, use_cache=False).tokens == alone[1]


def test_no_draft_crosses_the_switch(tuned_backend, alone):
    if tuned_backend["device"] == "cuda":
        pytest.skip("an asynchronous back end never drafts")
    with eager_drafts(), start(tuned_backend, speculation="auto") as model:
        assert answers(model.generate(*request) for request in REQUESTS) == alone
        assert len(model.engine.backend.steps) < len(REQUESTS) * OPTIONS.max_new_tokens / 2


def test_short_and_long_sequences_each_have_their_own_prefixes(tuned_backend):
    with start(tuned_backend) as model:
        usages = [model.generate(TEXT[:n], max_new_tokens=1).usage for n in (40, 70, 48, 80)]
    assert [usage.cached_tokens for usage in usages] == [0, 0, 32, 64]
