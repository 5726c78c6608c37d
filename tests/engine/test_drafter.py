"""Where drafts come from, and how their depth follows the load, the machine and their success."""

import math
import time
from dataclasses import replace
from functools import cache
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from inkstream import GenerateOptions
from inkstream.backends.cost import StepCost
from inkstream.backends.cpu.speculation import WEIGHT_COSTS
from inkstream.backends.interface import Capacity
from inkstream.engine.engine import Engine
from inkstream.engine.request import Submission
from inkstream.engine.speculation.lookup import Ngrams, forced_token
from inkstream.sampling.draw import Drawn
from inkstream.text.tokenizer import Tokenizer
from tests.support.backends import model_on, scripted_backend
from tests.support.models import END_OF_TEXT, TINY, byte_tokenizer, tiny_model


@pytest.mark.parametrize(
    ("tokens", "match"),
    [
        ([1], None),
        ([7, 7], (7, 1)),
        ([1, 2, 3, 1], (2, 1)),
        ([1, 2, 3, 2, 4, 1, 2], (3, 2)),
        ([1, 2, 3, 1, 2, 4, 1, 2], (4, 2)),
        ([1, 2, 3, 4, 5, 3, 4, 6, 1, 2, 3, 4], (5, 4)),
        ([256, 5, 9, 1, 8, 256], (5, 1)),
    ],
)
def test_an_ngram_guess_follows_the_latest_of_the_longest_matches(tokens, match):
    assert Ngrams(tokens).follower() == match


@pytest.mark.parametrize(
    ("allowed", "forced"),
    [({70: b"name"}, 70), ({3: b"n", 40: b"name", 41: b"na"}, 40), ({3: b"n", 4: b"me"}, None)],
)
def test_a_token_is_forced_if_the_others_only_begin_it(allowed, forced):
    mask = np.packbits(np.isin(np.arange(96), [*allowed]), bitorder="little").view(np.uint32)
    assert forced_token(mask, allowed.__getitem__) == forced


def test_a_draw_after_a_wrong_draft_is_the_next_draft_for_its_place():
    backend, spans = scripted_backend([5, 6, 7, *range(20, 60)]), []
    backend.speculation, launch = SimpleNamespace(exact=WEIGHT_COSTS[16], copy=None), backend.launch
    backend.launch = lambda step: spans.append(step.spans[0].tokens) or launch(step)
    with model_on(backend) as model:
        model.generate([5, 1, 2, 3], max_new_tokens=7)
    assert [span[:2] for span in spans[1:3]] == [[5, 1], [6, 7]]


@pytest.mark.parametrize(
    ("vocabulary", "setting", "speculates"),
    [(1_000, "auto", False), (600_000, "auto", True), (600_000, "off", False)],
)
def test_only_a_model_too_large_for_the_caches_speculates(vocabulary, setting, speculates):
    config = replace(TINY, vocab_size=vocabulary)
    with tiny_model(config, device="cpu", speculation=setting) as model:
        assert bool(model.engine.backend.speculation) == speculates


class SimulatedMachine:
    """A back end on a simulated clock, whose tokens seldom repeat, so only its copy can draft."""

    context, vocab_size, pages, asynchronous = 4096, 2**31, 10_000, False
    capacity = Capacity(64, 128, cost=StepCost(row=10**6))
    exact, copy = WEIGHT_COSTS[16], WEIGHT_COSTS[4]

    def __init__(self, agreement, copy_seconds, row_seconds):
        self.speculation, self.now, self._random = self, 0.0, Random(0)
        self._agreement, self._copy_seconds, self._row = agreement, copy_seconds, row_seconds

    def launch(self, step):
        drawn = [*map(Drawn, self._run(1, step))]
        return lambda: drawn

    def draft(self, step):
        tokens = self._run(self._copy_seconds, step)
        return [(each if self._random.random() < self._agreement else 0, 0.7) for each in tokens]

    def close(self):
        pass

    def _run(self, reading, step):
        rows = [token for span in step.spans for token in span.tokens]
        seconds = math.cbrt(reading**3 + (len(rows) * self._row) ** 3)
        self.now += seconds * self._random.uniform(0.9, 1.1)
        pairs = zip(step.drawn_rows, step.draws, strict=True)
        return [(rows[row] + draw.key) % draw.vocabulary for row, draw in pairs]


@cache
def many_words():
    raw = byte_tokenizer()
    raw.add_tokens([f"word {number}" for number in range(5_000)])
    return Tokenizer(raw, raw.get_vocab_size(), END_OF_TEXT, [END_OF_TEXT])


def speed_up(clients, agreement=0.9, copy_seconds=0.3, row_seconds=0.1):
    tokenizer, seconds = many_words(), []
    for speculating in (False, True):
        machine = SimulatedMachine(agreement, copy_seconds, row_seconds)
        machine.speculation = machine if speculating else None
        engine = Engine(machine, tokenizer)
        with patch.object(time, "perf_counter", lambda machine=machine: machine.now):
            for seed in range(10):
                options = GenerateOptions(seed=seed, max_new_tokens=100, ignore_eos=True)
                call = [Submission([1] * 20, choice=choice) for choice in range(clients)]
                for future in engine.submit_all(call, options):
                    future.result()
        engine.close()
        seconds.append(machine.now)
    return seconds[0] / seconds[1]


@pytest.mark.parametrize(
    ("conditions", "least"),
    [
        ({"clients": 1}, 1.6),
        ({"clients": 2}, 1.4),
        ({"clients": 4}, 1.05),
        ({"clients": 8}, 0.97),
        ({"clients": 1, "agreement": 0.3}, 0.97),
        ({"clients": 1, "agreement": 0}, 0.97),
        ({"clients": 1, "copy_seconds": 1.1}, 0.97),
        ({"clients": 1, "row_seconds": 1}, 0.95),
        ({"clients": 2, "row_seconds": 0.4}, 0.95),
    ],
    ids=str,
)
def test_in_simulated_time_drafts_gain_where_they_can_and_cost_little_elsewhere(conditions, least):
    assert speed_up(**conditions) > least
