"""Every back end's sampler, against the reference sampler and at its edges."""

import math
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from inkstream.sampling.draw import ADJUSTMENT, NO_TOKEN, Draw
from inkstream.sampling.noise import noise_key
from inkstream.sampling.reference import draw_token
from tests.support.backends import carry_out, constant_backend

KEYS = [noise_key(seed=1, choice=0, generated=count) for count in range(256)]


@pytest.fixture
def sample(any_backend):
    def sample(row, draws):
        with closing(constant_backend(torch.as_tensor(row), **any_backend)) as backend:
            return carry_out(backend, draws)

    return sample


def random_draw(random, vocabulary, key):
    adjustments = np.zeros(min(vocabulary, 40), ADJUSTMENT)
    adjustments["token"] = random.choice(vocabulary, len(adjustments), replace=False)
    adjustments["penalty"] = random.uniform(0.5, 2, len(adjustments))
    adjustments["shift"] = random.normal(0, 4, len(adjustments))
    mask = random.integers(2**32, size=-(-vocabulary // 32), dtype=np.uint32) | np.uint32(1)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    return Draw(
        vocabulary,
        temperature=one_of(0.0, 0.001, 0.7, 1.0, 3.0),
        top_k=one_of(0, 0, 1, 40, 1000, vocabulary - 1) % vocabulary,
        top_p=one_of(1.0, 1.0, 0.0, 0.5, 0.95),
        min_p=one_of(0.0, 0.0, 0.02, 1.0),
        key=key,
        logprobs=one_of(None, 0, 1, 20),
        adjustments=one_of(None, adjustments),
        mask=one_of(None, mask),
        forced=one_of(None, None, None, vocabulary - 1),
    )


@pytest.mark.parametrize(("width", "vocabulary"), [(3, 3), (333, 301), (50257, 50257)])
@pytest.mark.parametrize("ties", [False, True], ids=["distinct", "ties"])
def test_mixed_draws_give_what_the_reference_sampler_gives(sample, width, vocabulary, ties):
    random = np.random.default_rng(width)
    row = torch.tensor(random.normal(-20, 3, width), dtype=torch.float32)
    row = row.round() if ties else row
    draws = [random_draw(random, vocabulary, key) for key in KEYS[: 48 if width > 1000 else None]]
    for draw, drawn in zip(draws, sample(row, draws), strict=True):
        expected = draw_token(row, draw)
        assert drawn.token == expected.token, draw
        assert drawn.logprob == pytest.approx(expected.logprob, abs=2e-5)
        assert drawn.alternatives == (
            expected.alternatives
            and [(token, pytest.approx(value, abs=2e-5)) for token, value in expected.alternatives]
        )


@pytest.mark.parametrize(
    ("row", "fields", "possible"),
    [
        ([0.0, 2.0, 2.0, 1.0], {"temperature": 0.0}, {1}),
        ([1.0, 2.0, 0.5, 1.0], {"top_k": 2}, {0, 1, 3}),
        ([1.0, 1.1, 0.9], {"top_p": 0.0}, {1}),
        ([1.0, 1.0, 0.9], {"min_p": 1.0}, {0, 1}),
        ([3e38, -3e38, 0.0], {"temperature": 0.001, "top_p": 0.9}, {0}),
        ([50.0, -50.0, 0.0], {"temperature": 1e30}, {0, 1, 2}),
        ([0.0, 0.0, 99.0], {"vocabulary": 2}, {0, 1}),
        ([9.0, 0.0, 9.0, 0.0], {"mask": np.uint32([0b1010]), "top_k": 3}, {1, 3}),
        ([0.0, math.nan, 0.0], {}, {NO_TOKEN}),
        ([0.0, math.inf, 0.0], {"temperature": 0.0}, {NO_TOKEN}),
    ],
    ids=[
        "greedy-takes-the-lowest-id",
        "top-k-keeps-ties",
        "top-p-keeps-one",
        "min-p-keeps-equals",
        "coldest",
        "hottest",
        "padding-is-never-drawn",
        "the-mask-outranks-top-k",
        "nan",
        "infinity",
    ],
)
def test_edges(sample, row, fields, possible):
    draws = [replace(Draw(len(row), 1.0, key=key), **fields) for key in KEYS[:128]]
    assert {drawn.token for drawn in sample(row, draws)} == possible


def test_log_probabilities_are_those_of_the_untouched_row(sample):
    row = torch.tensor([1.0, 3.0, -2.0, 3.0, 0.5])
    favour = np.array([(2, 1.0, 50.0)], ADJUSTMENT)
    (drawn,) = sample(row, [Draw(5, 0.3, top_k=1, logprobs=20, adjustments=favour)])
    ids, logprobs = zip(*drawn.alternatives, strict=True)
    assert ids == (1, 3, 0, 4, 2)
    assert logprobs == pytest.approx(row.log_softmax(0)[list(ids)].tolist(), abs=1e-5)
    assert (drawn.token, drawn.logprob) == drawn.alternatives[-1]  # scorers compare them exactly
