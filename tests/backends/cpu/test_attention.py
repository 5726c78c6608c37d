"""A long sequence's attention is shared between threads, and no bit changes."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from inkstream.backends.choice import create_backend
from inkstream.backends.cpu.kernels.attention_tile import SEGMENT
from inkstream.backends.cpu.records import Kind
from inkstream.backends.interface import Span, Step, pages_for
from inkstream.sampling.draw import Draw
from inkstream.spec import spec_of
from tests.support.backends import assert_close, logits_of, random_ids
from tests.support.models import VARIANTS, VOCABULARY, random_gpt, with_windows

CONTEXT = 3 * SEGMENT + 40
IDS = random_ids(CONTEXT)


def backend_of(key_heads=1, window=None, **settings):
    config = replace(VARIANTS["llama"], max_positions=CONTEXT, kv_heads=key_heads)
    spec, weights = with_windows(spec_of(config), window, None), random_gpt(config).state_dict()
    return closing(create_backend(spec, weights, device="cpu", **settings))


@pytest.mark.parametrize(("key_heads", "window"), [(1, None), (2, 5), (6, SEGMENT + 30)])
def test_any_threads_and_spans_give_the_same_bits(key_heads, window):
    with backend_of(key_heads, window, precision=32) as backend:
        expected = logits_of(backend, IDS)
    with backend_of(key_heads, window, threads=1) as backend:
        alone = logits_of(backend, IDS)
    assert_close(alone, expected, 16)
    with backend_of(key_heads, window, threads=2) as backend:
        assert torch.equal(logits_of(backend, IDS, lengths=(1, 100, 4, 7, 41)), alone)


def test_one_key_head_is_shared_out_beside_a_short_sequence():
    pages = [*range(pages_for(CONTEXT))]
    with backend_of(threads=2) as backend:
        expected = logits_of(backend, IDS)[[0, 1, -3, -2, -1]]
        spans = [Span(IDS[:2], 0, [len(pages)]), Span(IDS[-3:], CONTEXT - 3, pages[::-1])]
        backend.launch(Step(spans, [*range(5)], [Draw(VOCABULARY)] * 5))()
        assert torch.equal(backend.logits(), expected)
        attention = backend._program[backend._program["kind"] == Kind.ATTEND]
        assert attention["tasks"].tolist() == [1 + 4, 1 + 4]
