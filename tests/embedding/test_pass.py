"""The inference pass of embedding models, one step at a time, against transformers."""

from contextlib import closing

import pytest
import torch

from inkstream.backends.choice import create_backend
from tests.support.backends import assert_close
from tests.support.embedding import POOLING, expected_vector, pooled_by, text_ids, tiny_embedder

TEXTS = [text_ids(length, seed=length) for length in (1, 70, 16, 3, 33)]


@pytest.mark.parametrize("kind", POOLING)
def test_a_ragged_step_matches_transformers(kind, any_backend):
    with closing(create_backend(*tiny_embedder(kind)[1:], **any_backend)) as backend:
        together = pooled_by(backend, TEXTS)
        alone = torch.cat([pooled_by(backend, [ids]) for ids in TEXTS])
    expected = torch.stack([expected_vector(kind, ids) for ids in TEXTS])
    assert_close(together, expected, backend.precision)
    assert backend.precision == 32 or torch.equal(together, alone)
