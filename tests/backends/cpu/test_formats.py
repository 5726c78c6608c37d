"""Each matrix has a weight format of its own."""

from contextlib import closing

import pytest
import torch

from inkstream.backends.cpu.backend import CpuBackend
from inkstream.backends.cpu.build import build_image
from inkstream.backends.interface import Capacity
from tests.support.backends import assert_close, logits_of, random_ids
from tests.support.models import module_and_spec

IDS = random_ids(50)


def logits_with(model, spec, bits_of, lengths=(50,)):
    image = build_image(spec, model.state_dict(), bits_of)
    with closing(CpuBackend(spec, image, Capacity(1, 64, 2))) as backend:
        return logits_of(backend, IDS, lengths)


@pytest.mark.parametrize("part", ["token_embedding", "attn.qkv", "mlp.fc2", "blocks.1", "head"])
def test_formats_mix_in_one_model(part):
    model, spec = module_and_spec("qwen3")

    def bits_of(name):
        return 8 if part in name else 16

    mixed, exact = logits_with(model, spec, bits_of), model(torch.tensor([IDS]))[0]
    assert_close(mixed, exact, 8)
    assert torch.equal(mixed, logits_with(model, spec, bits_of, lengths=(1, 2, 7)))
    wide, narrow = (logits_with(model, spec, lambda _, bits=bits: bits) for bits in (16, 8))
    assert (wide - exact).norm() < (mixed - exact).norm() < (narrow - exact).norm()
