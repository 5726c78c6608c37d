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
            spans, drawn = [Span([7], start, pages)] * rows, list(range(rows))
            bucket, words = messages.pack_inputs(spans, drawn, (16, 64))
            parts = messages.Inputs(*(words.numpy()[at] for at in messages.layout(bucket.rows)))
            assert bucket in buckets
            assert bucket.long == (start >= messages.SEGMENT)
            assert parts.small_blocks[: parts.small_block_count[0]].tolist() == list(range(rows))
            assert parts.drawn_rows[: parts.draw_count[0]].tolist() == drawn
            assert parts.pages.tolist() == pages * rows


def test_prompts_are_cut_into_large_blocks_and_short_spans_into_small_ones():
    spans = [Span([7] * 40, 5, [3, 4, 5], [9]), Span([8], 2, [6]), Span([9, 9], 0, [7])]
    bucket, words = messages.pack_inputs(spans, [], (4, 18))
    parts = messages.Inputs(*(words[at].tolist() for at in messages.layout(bucket.rows)))
    assert parts.large_blocks[: parts.large_block_count[0]] == [0, 18, 36]
    assert parts.small_blocks[: parts.small_block_count[0]] == [40, 41]
    assert parts.positions[:43] == [*range(5, 45), 2, 0, 1]
    assert parts.stops[39:43] == [45, 3, 2, 2]
    assert [parts.pages[table] for table in parts.block_tables[39:43]] == [3, 6, 7, 7]


def test_the_draws_follow_the_whole_address_of_their_extras():
    records, _ = pack_draws(Step([], [0, 1], [Draw(9)] * 2))
    words = messages.pack_records(records, 2**47 + 2**31).numpy()
    assert words[:2].view("int64")[0] == 2**47 + 2**31
    assert words[messages.HEAD_WORDS :].tobytes() == records


def test_every_part_is_aligned_as_triton_assumes():
    for bucket in messages.all_buckets(1024, 1024):
        assert all(place.start * 4 % 16 == 0 for place in messages.layout(bucket.rows))
