import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from inkstream import GPT, GptConfig
from inkstream.checkpoints.shapes import parameter_shapes
from inkstream.spec import spec_of
from tests.support.backends import TOLERANCES
from tests.support.models import VOCABULARY, random_gpt, tiny_model

EXAMPLE = GptConfig.sinusoidal(
    vocab_size=1000,
    dimension=64,
    heads=4,
    head_dimension=16,
    mlp_dimension=256,
    max_positions=128,
    layers=2,
)
ODD_WIDTHS = replace(
    EXAMPLE, vocab_size=VOCABULARY, dimension=35, heads=5, head_dimension=7, mlp_dimension=19
)


def head_by_head(model, ids):
    """The variant's forward pass in float64 numpy, with each head's own three projections."""
    config = model.config
    weights = {name: tensor.double().numpy() for name, tensor in model.state_dict().items()}
    width, size = config.dimension, config.head_dimension

    def linear(x, name, rows=slice(None)):
        return x @ weights[f"{name}.weight"][rows].T + weights[f"{name}.bias"][rows]

    def norm(x, name):
        scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(x, name, head):
        starts = [part * width + head * size for part in range(3)]
        queries, keys, values = (linear(x, name, slice(start, start + size)) for start in starts)
        shares = np.tril(np.exp(queries @ keys.T / math.sqrt(size)))
        return shares / shares.sum(-1, keepdims=True) @ values

    x = weights["token_embedding.weight"][ids]
    for position, column in np.ndindex(x.shape):
        wave = math.cos if column % 2 else math.sin
        x[position, column] += wave(position / 10_000 ** (column // 2 * 2 / width))
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        normed = norm(x, f"{block}.ln1")
        x = x + np.hstack([attend(normed, f"{block}.attn.qkv", h) for h in range(config.heads)])
        hidden = np.maximum(linear(norm(x, f"{block}.ln2"), f"{block}.mlp.fc1"), 0)
        x = x + linear(hidden, f"{block}.mlp.fc2")
    return torch.from_numpy(linear(norm(x, "ln_final"), "head"))


@pytest.mark.parametrize(("config", "count"), [(EXAMPLE, 220_776), (GptConfig(), 124_439_808)])
def test_parameter_count(config, count):
    assert sum(shape.numel() for shape in parameter_shapes(spec_of(config)).values()) == count


@pytest.mark.parametrize("config", [EXAMPLE, ODD_WIDTHS], ids=["example", "odd-widths"])
def test_logits_match_a_head_by_head_computation(config):
    model = random_gpt(config)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, config.max_positions))
    expected = torch.stack([head_by_head(model, row) for row in ids])
    torch.testing.assert_close(model(torch.from_numpy(ids)).double(), expected, atol=1e-4, rtol=0)


def test_every_back_end_matches_it_at_odd_widths(any_backend):
    prompt = list(range(3, 43))
    with tiny_model(ODD_WIDTHS, **any_backend) as model:
        answer = model.generate(prompt, max_new_tokens=24, seed=1, logprobs=0, ignore_eos=True)
    ids = [token.id for token in answer.tokens]
    logits = head_by_head(random_gpt(ODD_WIDTHS), prompt + ids[:-1])[len(prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
    slack = 2 * TOLERANCES[any_backend["precision"]].atol
    assert [token.logprob for token in answer.tokens] == pytest.approx(expected, abs=slack)


def test_heads_must_fill_the_width():
    with pytest.raises(ValueError, match=r"\(4 x 8\) must equal dimension 64"):
        replace(EXAMPLE, head_dimension=8)


def test_weights_start_as_torch_leaves_them():
    torch.manual_seed(0)
    model = GPT(EXAMPLE).requires_grad_(False)
    assert float(model.token_embedding.weight.std()) == pytest.approx(1, abs=0.02)
    for parameter in (model.head.weight, model.head.bias):
        assert float(parameter.abs().max()) == pytest.approx(1 / math.sqrt(64), rel=0.01)


def test_a_field_that_is_given_overrides_the_preset():
    assert GptConfig.sinusoidal(activation="gelu") == replace(
        GptConfig.sinusoidal(), activation="gelu"
    )
