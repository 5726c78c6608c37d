"""What each option does on each back end, against transformers' processors and by frequency."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from inkstream import GenerateOptions
from inkstream.errors import RequestError
from inkstream.sampling.noise import gumbel_noise, noise_key
from inkstream.sampling.rules import Sampler, SamplingRules
from tests.support.backends import carry_out, constant_backend, model_on
from tests.support.models import VOCABULARY

PROCESSORS = {  # in the order in which transformers applies them
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "no_repeat_ngram_size": NoRepeatNGramLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
SAMPLES = 2048
UNLIKELY = 1e-4
SEED = 11


def shuffled(row):
    return row[torch.randperm(len(row), generator=torch.Generator().manual_seed(0))]


def processed(row, history, fields):
    """The scores that transformers would sample from."""
    chosen = [kind(fields[name]) for name, kind in PROCESSORS.items() if fields.get(name)]
    return LogitsProcessorList(chosen)(torch.tensor([history]), row[None].clone())[0]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 2.5},
        {"top_k": 5},
        {"top_k": 1_000_000},
        {"top_p": 0.7},
        {"min_p": 0.4},
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 2},
        {"temperature": 0.5, "top_k": 8, "top_p": 0.8},
        {"temperature": 0.7, "top_p": 0.9, "min_p": 0.25, "repetition_penalty": 0.7},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_that_transformers_gives(any_backend, fields):
    row, prompt = shuffled(torch.linspace(-1, 1.2, 21)), [3, 7, 3, 12, 20, 0, 3]
    rules = Sampler(SamplingRules(GenerateOptions(**fields), len(row)), prompt, SEED, choice=0)
    with closing(constant_backend(row, **any_backend)) as backend:
        drawn = carry_out(backend, [rules.draw(count) for count in range(SAMPLES)])
    counts = np.bincount([each.token for each in drawn], minlength=len(row))
    expected = SAMPLES * processed(row, prompt, fields).double().softmax(0).numpy()
    assert (counts > 0).tolist() == (expected > 0).tolist()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > UNLIKELY


@pytest.fixture(scope="module")
def row():
    """Some logits on either side of zero, which a repetition penalty treats differently."""
    row = torch.full([VOCABULARY], -30.0)
    row[:12] = shuffled(torch.linspace(-1.13, 0.9, 12))
    return row


@pytest.fixture(scope="module")
def model(row, any_backend):
    with model_on(constant_backend(row, **any_backend)) as model:
        yield model


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 4},
        {"presence_penalty": 0.71},
        {"frequency_penalty": 0.23},
        {"presence_penalty": -0.4, "frequency_penalty": 0.31},
        {"logit_bias": {40: 31.0, 3: -100.0}},
        {"logit_bias": {5: 2.0}, "repetition_penalty": 1.4, "frequency_penalty": 0.17},
    ],
    ids=str,
)
def test_penalties_follow_the_growing_history(model, row, fields, temperature):
    """Presence, frequency and bias are OpenAI's: the first two count only generated tokens."""
    prompt, new = [2, 5, 2, 9, 0, 1], []
    for count in range(1 + 5 * fields.get("no_repeat_ngram_size", 6)):
        scores = processed(row, prompt + new, fields).double()
        for token, times in Counter(new).items():
            scores[token] -= fields.get("presence_penalty", 0)
            scores[token] -= fields.get("frequency_penalty", 0) * times
        for token, bias in fields.get("logit_bias", {}).items():
            scores[token] += bias
        noise = gumbel_noise(noise_key(SEED, 0, count), VOCABULARY)
        new.append(int((scores.numpy() + temperature * noise).argmax()))
    completion = model.generate(
        prompt, max_new_tokens=len(new), temperature=temperature, seed=SEED, **fields
    )
    assert [token.id for token in completion.tokens] == new


def test_banning_every_token_fails_that_request_alone(model):
    with pytest.raises(RequestError, match="leaves no token"):
        model.generate(list(range(VOCABULARY - 2)), no_repeat_ngram_size=1, ignore_eos=True)
    assert len(model.generate([1], temperature=1e308, ignore_eos=True).tokens) == 16


@pytest.mark.parametrize("neighbour", [(1, 0, 0), (0, 1, 0), (0, 0, 1)], ids=str)
def test_neighbouring_seeds_choices_and_steps_draw_independently(neighbour):
    table = np.zeros((4, 4))
    for seed in range(-SAMPLES, SAMPLES, 2):
        keys = noise_key(seed, 0, 0), noise_key(seed + neighbour[0], *neighbour[1:])
        table[tuple(gumbel_noise(key, 4).argmax() for key in keys)] += 1
    assert chi2_contingency(table).pvalue > UNLIKELY
