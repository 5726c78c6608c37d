"""Guessing ahead saves steps, and changes nothing else."""

import pytest

from inkstream import GenerateOptions
from inkstream.engine.guessing import guess_next
from tests.support.backends import Watched, random_ids
from tests.support.models import tiny_model

FEW_TOKENS = {"logit_bias": {1: 21, 2: 20, 3: 18}, "logprobs": 2, "max_new_tokens": 90}


@pytest.mark.parametrize(
    ("tokens", "hints", "guesses"),
    [
        ([1], {}, []),
        ([1, 2, 3, 1], {}, [2, 3, 1]),
        ([1, 2, 3, 2, 4, 1, 2], {}, [3, 2, 4]),
        ([1, 2, 3, 1, 2, 4, 1, 2], {}, [4, 1, 2]),
        ([1, 2, 3, 4, 5, 3, 4, 6, 1, 2, 3, 4], {}, [5, 3, 4]),
        ([7, 7], {}, [7, 7, 7]),
        ([1, 2], {2: 8, 4: 9}, [8]),
        ([1, 2, 3], {3: 1, 4: 9}, [1, 2, 3]),
    ],
)
def test_guesses_follow_the_latest_and_longest_match_or_else_a_hint(tokens, hints, guesses):
    assert guess_next(tokens, hints, 3) == guesses


def run(cheap_rows, precision, requests):
    """Each answer, then that to its own history from the prefix cache, and the count of steps."""
    settings = {"device": "cpu", "precision": precision}
    with tiny_model(wrap=lambda inner: Watched(inner, cheap_rows=cheap_rows), **settings) as model:
        answers = []
        for prompt, options in requests:
            first = model.generate(prompt, options)
            history = prompt + [token.id for token in first.tokens]
            answers += [first, model.generate(history, options, max_new_tokens=5)]
        assert model.engine.meter.generated_tokens == sum(len(each.tokens) for each in answers)
        return [(each.tokens, each.finish_reason) for each in answers], model.engine.stats().steps


@pytest.mark.parametrize("precision", [16, 8])
def test_answers_are_the_same_in_fewer_steps(precision):
    requests = [
        (random_ids(length, seed), GenerateOptions(seed=seed, **FEW_TOKENS, **fields))
        for seed, (length, fields) in enumerate(
            [
                (1, {}),
                (30, {"temperature": 0}),
                (470, {}),
                (16, {"stop": '##"#'}),
                (9, {"top_k": 2}),
            ]
        )
    ]
    plain, plain_steps = run(0, precision, requests)
    guessed, guessed_steps = run(4, precision, requests)
    assert guessed == plain
    assert guessed_steps < 0.8 * plain_steps
