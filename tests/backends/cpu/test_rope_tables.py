"""RoPE tables are filled as far as sequences reach, and hold what one whole table would."""

from contextlib import closing

import torch

from inkstream.backends.choice import create_backend
from inkstream.backends.cpu.runtime import rope_tables
from tests.support.backends import logits_of, random_ids
from tests.support.families import tiny_family


def test_a_table_that_grows_gives_the_same_bits(monkeypatch):
    (_, spec, weights), ids = tiny_family("gemma3_text"), random_ids(150)
    with closing(create_backend(spec, weights, device="cpu")) as backend:
        expected = logits_of(backend, ids)
    monkeypatch.setattr(rope_tables, "POSITIONS_AT_ONCE", 32)
    with closing(create_backend(spec, weights, device="cpu")) as backend:
        assert torch.equal(logits_of(backend, ids, lengths=(32, 1, 100)), expected)
        assert backend._rope_tables.filled == 160 < spec.context
