import copy
import math

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from inkstream.training.corpus import Corpus
from inkstream.training.settings import TrainingSettings
from inkstream.training.trainer import Trainer
from tests.training.support import TINY

ALPHABET = "".join(map(chr, range(32, 32 + 65)))
NOISE = Corpus(ALPHABET, np.random.default_rng(0).integers(65, size=5000, dtype=np.uint8))
CYCLE = Corpus(ALPHABET, np.arange(500, dtype=np.uint16) % 7)


def tiny_trainer(corpus, **fields):
    return Trainer(corpus, TrainingSettings(**TINY | fields))


def test_the_default_model_starts_by_guessing_evenly():
    trainer = Trainer(NOISE, TrainingSettings(evaluation_batches=1))
    assert sum(parameter.numel() for parameter in trainer.model.parameters()) == 809_856
    assert trainer.validation_loss() == pytest.approx(math.log(65), abs=0.1)


def test_the_learning_rate_rises_in_a_line_and_falls_in_a_cosine():
    rates = map(TrainingSettings().learning_rate_at, [0, 99, 199, 200, 1800, 2600, 5000])
    assert list(rates) == pytest.approx([5e-6, 5e-4, 1e-3, 1e-3, 7.5e-4, 5e-4, 0])


def test_steps_match_a_plain_training_loop():
    trainer = tiny_trainer(CYCLE, weight_decay=0.5, max_gradient_norm=0.1)
    model = copy.deepcopy(trainer.model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    batches = []
    trainer.model.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    for step in range(6):
        loss = trainer.advance()
        inputs = batches[step]
        expected = torch.nn.functional.cross_entropy(model(inputs).mT, (inputs + 1) % 7)
        assert loss == pytest.approx(expected.item(), abs=1e-4)
        optimizer.zero_grad()
        expected.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] = trainer.settings.learning_rate_at(step)
        optimizer.step()


@pytest.mark.parametrize("variant", ["gpt2", "sinusoidal"])
def test_a_pattern_is_learnt_and_noise_is_not(variant):
    losses = []
    for corpus in (CYCLE, NOISE):
        trainer = tiny_trainer(corpus, variant=variant, steps=60, learning_rate=0.03)
        for _ in range(60):
            trainer.advance()
        losses.append(trainer.validation_loss())
    assert losses[0] < 0.2
    assert losses[1] > 4  # lower would mean that a position can see its own answer


def test_evaluation_repeats_exactly_and_leaves_dropout_on():
    trainer = tiny_trainer(NOISE, dropout=0.5)
    assert trainer.validation_loss() == trainer.validation_loss()
    assert trainer.model.training


def test_the_seed_decides_the_run():
    first, again, other = (tiny_trainer(NOISE, seed=seed).advance() for seed in (1, 1, 2**64 - 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": 200, "warmup_steps": 200}, "`steps` 200 must exceed the 200 warm-up steps"),
        ({"heads": 3}, "dimension 128 must divide by heads 3"),
        ({"variant": "sinusoidal", "head_dimension": 8}, "must equal dimension 128"),
    ],
)
def test_settings_that_disagree_are_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        TrainingSettings(**fields)


@pytest.mark.parametrize(
    ("steps", "warmup"), [(1, 0), (150, 15), (200, 20), (201, 200), (5000, 200)]
)
def test_the_default_warmup_fits_a_short_run(steps, warmup):
    assert TrainingSettings(steps=steps).warmup_steps == warmup
