"""Every back end's logits, against the trainable module."""

from contextlib import closing

import pytest
import torch

from inkstream.backends.choice import create_backend
from inkstream.backends.interface import Span, Step
from inkstream.errors import DeviceError
from inkstream.sampling.draw import Draw
from inkstream.spec import spec_of
from tests.support.backends import assert_close, logits_of, random_ids
from tests.support.models import TINY, VARIANTS, VOCABULARY, module_and_spec, random_gpt


@pytest.fixture(params=[*VARIANTS, "uneven"])
def variant(request):
    return module_and_spec(request.param)


@pytest.fixture
def model(variant):
    return variant[0]


@pytest.fixture
def backend(variant, any_backend):
    model, spec = variant
    with closing(create_backend(spec, model.state_dict(), **any_backend)) as backend:
        yield backend


def test_logits_match_the_module_over_a_whole_context(model, backend):
    ids = random_ids(model.config.max_positions)
    logits = logits_of(backend, ids, lengths=(1, 37, 1, 1, 128, 2, 15))
    assert_close(logits, model(torch.tensor([ids]))[0], backend.precision)


def test_spans_of_one_step_see_only_their_own_pages(model, backend):
    first, other = random_ids(40, seed=1), random_ids(21, seed=2)
    fork = first[:32] + random_ids(9, seed=3)  # reads two pages that the same step writes
    backend.launch(Step([Span(other[:20], 0, [4, 1])], [], []))()
    spans = [
        Span(other[20:], 20, [4, 1]),
        Span(first, 0, [6, 0, 3]),
        Span(fork[32:], 32, [6, 0, 2]),
    ]
    drawn = backend.launch(Step(spans, [0, 8, 40, 49], [Draw(VOCABULARY)] * 4))()
    logits = backend.logits().cpu()
    expected = [model(torch.tensor([ids]))[0, -1] for ids in (other, first[:8], first, fork)]
    assert_close(logits, torch.stack(expected), backend.precision)
    assert [each.token for each in drawn] == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    "setting",
    [{"device": "tpu"}, {"precision": 5}, {"threads": 0}, {"max_batch": -1}, {"kv_cache_mb": 0}],
    ids=lambda setting: next(iter(setting)),
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(DeviceError, match=next(iter(setting))):
        create_backend(spec_of(TINY), random_gpt().state_dict(), **setting)
