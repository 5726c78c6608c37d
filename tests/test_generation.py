"""`generate`, the loop over a live module."""

import math
from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from inkstream import GenerateOptions, generate
from inkstream.errors import EngineError, RequestError
from tests.support.models import TINY, random_gpt

CONTEXT = 12
PROMPTS = torch.tensor([[7, 200, 31], [90, 4, 4]])


@pytest.fixture
def model():
    config = replace(TINY, max_positions=CONTEXT, dropout=0.3, tied_head=False)
    return random_gpt(config).double().train()


def run(model, ids=PROMPTS, on_token=None, **fields):
    return generate(model, ids, GenerateOptions(**fields), on_token)


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS.repeat(1, 5)], ids=["short", "overlong"])
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0, "use_cache": False},
        {"temperature": 1e-300},
        {"temperature": 5, "top_k": 1},
    ],
    ids=str,
)
def test_greedy_takes_the_likeliest_token_of_the_newest_window(model, prompts, fields):
    generated, expected = run(model, prompts, max_new_tokens=30, **fields), prompts
    model.eval()
    for _ in range(30):
        expected = torch.cat([expected, model(expected[:, -CONTEXT:])[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(generated, expected)


def test_a_seed_fixes_the_sample_with_or_without_the_cache(model):
    twins = PROMPTS[:1].repeat(2, 1)
    sample = run(model, twins, max_new_tokens=30, seed=5)
    assert torch.equal(run(model, twins, max_new_tokens=30, seed=5, use_cache=False), sample)
    assert not torch.equal(run(model, twins, max_new_tokens=30, seed=6), sample)
    assert not torch.equal(*sample)


def test_a_missing_seed_comes_from_torch(model):
    torch.manual_seed(1)
    first, second = generate(model, PROMPTS), generate(model, PROMPTS)
    torch.manual_seed(1)
    assert torch.equal(generate(model, PROMPTS), first)
    assert not torch.equal(first, second)
    assert first.shape == (2, 3 + 16)


@pytest.mark.parametrize(
    ("use_cache", "widths"), [(True, [10, 1, 1, 12, 12]), (False, [10, 11, 12, 12, 12])]
)
def test_each_step_computes_only_what_it_needs(model, use_cache, widths):
    steps = []
    model.register_forward_hook(
        lambda _, inputs, logits: steps.append(
            (inputs[0].shape[1], logits.shape[1], logits.requires_grad)
        )
    )
    run(model, torch.arange(10)[None], max_new_tokens=5, use_cache=use_cache)
    assert steps == [(width, 1, False) for width in widths]


@pytest.mark.parametrize(("answers", "count"), [([None, 0, "", True], 4), ([True, False], 2)])
def test_on_token_sees_each_column_and_only_false_stops_it(model, answers, count):
    columns = []

    def on_token(column):
        columns.append(column)
        return answers[len(columns) - 1]

    generated = run(model, on_token=on_token, max_new_tokens=4)
    assert [column.shape for column in columns] == [(2, 1)] * count
    assert torch.equal(generated, torch.cat([PROMPTS, *columns], dim=1))


@pytest.mark.parametrize("training", [True, False])
def test_every_module_gets_its_mode_back_even_after_an_error(model, training):
    model.train(training).blocks[0].eval()
    modes = [module.training for module in model.modules()]
    run(model)
    assert [module.training for module in model.modules()] == modes
    with pytest.raises(ZeroDivisionError):
        run(model, on_token=lambda _: 1 / 0)
    assert [module.training for module in model.modules()] == modes
    assert torch.is_grad_enabled()


def test_no_new_tokens_and_an_exact_fit_are_accepted(model):
    assert torch.equal(run(model, max_new_tokens=0), PROMPTS)
    assert run(model, max_new_tokens=CONTEXT - 3, overflow="error").shape == (2, CONTEXT)


@pytest.mark.parametrize("field", ["max_new_tokens", "temperature", "top_k"])
def test_a_negative_option_is_refused(field):
    with pytest.raises(ValidationError, match=field):
        GenerateOptions(**{field: -2})


@pytest.mark.parametrize(
    ("ids", "fields", "param"),
    [
        (PROMPTS[:, :0], {}, "prompt"),
        (PROMPTS[0], {}, "prompt"),
        (PROMPTS, {"stop": "."}, "stop"),
        (PROMPTS, {"logprobs": 0}, "logprobs"),
        (PROMPTS, {"logit_bias": {257: 1}}, "logit_bias"),
        (PROMPTS, {"max_new_tokens": CONTEXT - 2, "overflow": "error"}, "max_new_tokens"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(model, ids, fields, param):
    with pytest.raises(
        RequestError,
    ) as refusal:
        run(model, ids, **fields)
    assert refusal.value.param == param


def test_a_diverged_model_is_an_error_and_not_a_token(model):
    model.ln_final.bias.data[0] = math.nan
    with pytest.raises(EngineError, match="not finite"):
        run(model)
