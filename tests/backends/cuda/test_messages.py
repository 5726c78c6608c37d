"""The words that go to the device."""

import pytest

from inkstream.backends.cuda import messages
from inkstream.backends.interface import Span, Step, pages_for
from inkstream.backends.packed_draws import pack_draws
from inkstream.sampling.draw import Draw


@pytest.mark.parametrize("context", [16, messages.SEGMENT, messages.SEGMENT + 1, 1024])
@pytest.mark.parametrize("max_rows", [1, 16, 17, 100])
def test_every_step_has_a_bucket_whose_parts_do_not_overlap(context, max_rows):
    buckets, pages = messages.all_buckets(max_rows, context), list(range(pages_for(context)))
    for rows in range(1, max_rows + 1):
        for start in (0, context - 1):
            step = Step([Span([7], start, pages)] * rows, list(range(rows)), [Draw(9)] * rows)
            draws, _ = pack_draws(step)
            bucket, words = messages.pack_inputs(step.spans, 16, draws, 2**47 + 2**31)
            parts = messages.Inputs(*(words.numpy()[at] for at in messages.layout(bucket.rows)))
            assert bucket in buckets
            assert bucket.long == (start >= messages.SEGMENT)
            assert parts.extras_address.view("int64")[0] == 2**47 + 2**31
            assert parts.block_starts[: rows + 1].tolist() == list(range(rows + 1))
            assert parts.draws.tobytes().startswith(draws)
            assert parts.pages.tolist() == pages * rows


def test_every_part_is_aligned_as_triton_assumes():
    for bucket in messages.all_buckets(1024, 1024):
        assert all(place.start * 4 % 16 == 0 for place in messages.layout(bucket.rows))
