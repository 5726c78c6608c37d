"""Speculative decoding saves steps, and changes nothing else."""

from dataclasses import replace

import pytest

from inkstream import GenerateOptions
from inkstream.engine.speculation import lookup
from tests.support.backends import Watched, model_on, random_ids, scripted_backend
from tests.support.models import TINY, tiny_model

FEW_TOKENS = {"logit_bias": {1: 21, 2: 20, 3: 18}, "logprobs": 2, "max_new_tokens": 90}


@pytest.mark.parametrize(
    ("tokens", "hints", "drafts"),
    [
        ([1], {}, []),
        ([1, 2, 3, 1], {}, [2, 3, 1]),
        ([1, 2, 3, 2, 4, 1, 2], {}, [3, 2, 4]),
        ([1, 2, 3, 1, 2, 4, 1, 2], {}, [4, 1, 2]),
        ([1, 2, 3, 4, 5, 3, 4, 6, 1, 2, 3, 4], {}, [5, 3, 4]),
        ([256, 5, 9, 1, 8, 256], {}, [5, 9, 1]),
        ([7, 7], {}, [7, 7, 7]),
        ([1, 2], {2: 8, 4: 9}, [8]),
        ([1, 2, 3], {3: 1, 4: 9}, [1, 2, 3]),
    ],
)
def test_drafts_follow_the_latest_and_longest_match_or_else_a_hint(tokens, hints, drafts):
    assert lookup(tokens, hints, 3) == drafts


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
    drafted, drafted_steps = run(4, precision, requests)
    assert drafted == plain
    assert drafted_steps < 0.8 * plain_steps


@pytest.mark.parametrize(("vocabulary", "drafts"), [(1_000, False), (600_000, True)])
def test_only_a_model_too_large_for_the_caches_drafts(vocabulary, drafts):
    config = replace(TINY, vocab_size=vocabulary)
    with tiny_model(config, device="cpu", wrap=Watched) as model:
        model.generate([1, 2, 3], **FEW_TOKENS)
        assert ([4] in model.engine.backend.steps) == drafts


def test_speculation_off_drafts_nothing_and_gives_the_same_answer():
    config, answers, most_rows = replace(TINY, vocab_size=600_000), {}, {}
    for setting in ("auto", "off"):
        with tiny_model(config, device="cpu", speculation=setting, wrap=Watched) as model:
            answers[setting] = model.generate([1], seed=0, **FEW_TOKENS).tokens
            most_rows[setting] = max(map(sum, model.engine.backend.steps))
    assert most_rows == {"auto": 4, "off": 1}
    assert answers["off"] == answers["auto"]


def test_a_draw_after_a_wrong_draft_is_the_next_draft_for_its_place():
    backend, spans = scripted_backend([5, 6, 7, 8, 9, 7, *range(20, 40)]), []
    backend.capacity, launch = replace(backend.capacity, cheap_rows=4), backend.launch
    backend.launch = lambda step: spans.append(step.spans[0].tokens) or launch(step)
    with model_on(backend) as model:
        tokens = model.generate([5, 1, 2, 3], max_new_tokens=7).tokens
    assert spans[1:3] == [[5, 1, 2, 3], [6, 7, 8, 9]]
    assert [token.id for token in tokens[:4]] == [5, 6, 7, 20]
