"""The integer products, on the rows that come closest to overflowing them."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from inkstream import GPT
from inkstream.backends.choice import create_backend
from inkstream.spec import spec_of
from tests.support.backends import logits_of
from tests.support.models import TINY

ERRORS = {16: 2e-3, 8: 2e-2, 4: 0.15}
"""By precision, as a share of the product of the two rows' norms."""


def extreme_rows(width):
    """Flat, spiky and sparse rows with their negatives. Each row is the worst match for itself."""
    generator, places = torch.Generator().manual_seed(width), torch.arange(width)
    noise = torch.randn(6, width, generator=generator)
    stripe = 2 * -(-width // 32)  # inputs this far apart share a group at 8 bits
    one_group = places % stripe == stripe - 1
    rows = [torch.ones(width), *noise[:2], noise[2].sign(), noise[3] ** 5, noise[4] * one_group]
    rows += [places == 0, places == width - 1, places >= width - 2, places % 8 == 7, one_group]
    rows += [one_group * (places >= width - count * stripe) for count in (2, 3)]
    rows += [places // stripe % 2 * 2 - 1, noise[5] + 1000 * (places == width - 1)]
    rows = torch.stack([row.float() for row in rows])
    return torch.cat([rows, -rows, torch.zeros(1, width)])


def multiplier(inputs, weights, gain=1.0):
    """A model whose logits after token t are `inputs[t]`, normed, times `weights`."""
    count, width = inputs.shape
    shape = {"vocab_size": count, "dimension": width, "mlp_dimension": 1, "head_dimension": 2}
    config = replace(TINY, **shape, layers=1, heads=1, norm="rms", tied_head=weights is None)
    model = GPT(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.token_embedding.weight.copy_(inputs)
    model.ln_final.weight[:] = gain
    if weights is not None:
        model.head.weight.copy_(weights)
    return model


def logits_at(precision, model, ids, lengths):
    backend = create_backend(
        spec_of(model.config), model.state_dict(), device="cpu", precision=precision
    )
    with closing(backend):
        return logits_of(backend, ids, lengths)


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("width", [3, 16, 33, 256, 290, 1024, 4100])
def test_no_sum_overflows(width, precision):
    rows = extreme_rows(width)
    model, ids = multiplier(rows, rows), list(range(len(rows)))
    errors = logits_at(precision, model, ids, [len(ids)]) - model(torch.tensor([ids]))[0]
    assert (errors.abs() <= ERRORS[precision] * width**0.5 * rows.norm(dim=1)).all()


@pytest.mark.parametrize("precision", ERRORS)
def test_every_count_of_rows_gives_the_same_bits(precision):
    rows = extreme_rows(290).repeat(20, 1)  # enough outputs for a task to have several panels
    counts = [*range(1, 10), *range(27, 36)]
    model, ids = multiplier(rows, rows), [place % len(rows) for place in range(sum(counts))]
    assert torch.equal(*(logits_at(precision, model, ids, each) for each in (counts, [1])))


@pytest.mark.parametrize("precision", ERRORS)
def test_weights_whose_squares_underflow_do_not_overflow_a_sum(precision):
    weights = torch.logspace(-17, -28, 12)[:, None].expand(12, 4100)
    model = multiplier(torch.ones(12, 4100), weights)
    logits = logits_at(precision, model, [0], [1])
    torch.testing.assert_close(logits, model(torch.tensor([[0]]))[0], rtol=0.02, atol=1e-17)
    assert (logits >= 0).all()


@pytest.mark.parametrize(("precision", "largest_error"), [(16, 0.01), (8, 0.2)])
@pytest.mark.parametrize("first_half", [1, 1e-6, 0])
def test_a_few_huge_gains_do_not_blur_the_other_inputs(first_half, precision, largest_error):
    rows = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    rows[:, -3:] *= 0.1
    gain = torch.tensor([first_half] * 128 + [1] * 125 + [1000] * 3)
    model, ids = multiplier(rows, None, gain), list(range(len(rows)))
    errors = logits_at(precision, model, ids, [len(ids)]) - model(torch.tensor([ids]))[0]
    assert errors.std() < largest_error


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_torchs_default_dtype_changes_nothing(dtype, request):
    model = multiplier(extreme_rows(33), None)
    expected = logits_at(8, model, [0, 1, 2], [3])
    torch.set_default_dtype(dtype)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    assert torch.equal(logits_at(8, model, [0, 1, 2], [3]), expected)
