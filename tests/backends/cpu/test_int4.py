"""Precision 4: every family, the same bits under any load, and what calibration gains."""

from contextlib import closing

import pytest
import torch

from inkstream.backends.choice import create_backend
from inkstream.backends.cpu.backend import CpuBackend
from inkstream.backends.cpu.calibration import sample_inputs
from inkstream.backends.cpu.image import EXACT
from inkstream.backends.cpu.records import Kind
from inkstream.backends.cpu.runtime.program import Recorder
from inkstream.backends.interface import Capacity, Span, Step
from inkstream.sampling.draw import NO_TOKEN, Draw
from inkstream.spec import spec_of
from tests.backends.cpu.test_products import multiplier
from tests.support.backends import logits_of, random_ids
from tests.support.families import FAMILIES, tiny_family
from tests.support.models import VARIANTS, module_and_spec

IDS = random_ids(60)


def logits_at(precision, spec, weights, lengths=(60,), **settings):
    backend = create_backend(spec, weights, device="cpu", precision=precision, **settings)
    with closing(backend):
        assert backend.precision == precision
        return logits_of(backend, IDS, lengths)


def error_of(logits, exact):
    return ((logits - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("kind", [*VARIANTS, "uneven", *FAMILIES])
def test_each_family_is_close_to_float32_and_the_same_on_every_start(kind):
    if kind in FAMILIES:
        _, spec, weights = tiny_family(kind)
    else:
        module, spec = module_and_spec(kind)
        weights = module.state_dict()
    logits = logits_at(4, spec, weights, threads=1)
    assert error_of(logits, logits_at(32, spec, weights)) < 0.25
    again = logits_at(4, spec, weights, (1, 2, 3, 7, 33), threads=3, max_batch=1, kv_cache_mb=1)
    assert torch.equal(logits, again)


@pytest.mark.parametrize("width", [200, 1700], ids=["one block", "three blocks"])
def test_a_copy_moves_its_errors_to_where_the_first_programs_inputs_do_not_reach(width):
    generator = torch.Generator().manual_seed(0)
    head, directions = torch.randn(2, 64, width, generator=generator)
    model = multiplier(torch.randn(64, 8, generator=generator) @ directions[:8], head * 0.02)
    spec, weights, ids = spec_of(model.config), model.state_dict(), [*range(64)]
    recorder = Recorder(spec)
    exact = recorder.record(weights, lambda _: 16)
    samples = sample_inputs(spec, recorder.image({EXACT: exact}), threads=2)
    copy = recorder.record(weights, lambda _: 4, samples)
    assert set(copy["matrix"]["bits"][copy["kind"] == Kind.MULTIPLY]) == {4}
    assert set(copy["matrix"]["bits"][copy["kind"] == Kind.EMBED]) == {16}
    with closing(CpuBackend(spec, recorder.image({EXACT: copy}), Capacity(1, 64))) as backend:
        error = error_of(logits_of(backend, ids), model(torch.tensor([ids]))[0])
    assert error < 0.02  # rounding each weight to its nearest level leaves 0.065


@pytest.mark.parametrize("damage", [torch.nan, torch.inf, 3e38])
def test_damaged_weights_load_and_draw_no_token(damage):
    module, spec = module_and_spec("gpt2")
    weights = module.state_dict()
    weights["blocks.0.mlp.fc1.weight"][3] = damage
    with closing(create_backend(spec, weights, device="cpu", precision=4)) as backend:
        (drawn,) = backend.launch(Step([Span([1], 0, [0])], [0], [Draw(spec.vocab_size)]))()
    assert drawn.token == NO_TOKEN
