"""A step's budget follows the model."""

import pytest

from inkstream.backends.cost import StepCost
from tests.support.families import PUBLISHED, published_spec


@pytest.mark.parametrize("name", PUBLISHED)
def test_32_short_streams_decode_in_one_step_however_large_the_head(name):
    cost = StepCost.of(published_spec(name), budget=1)
    assert 32 * cost.of_span(200, 1, 1) <= cost.budget < 32 * cost.of_span(8000, 1, 1)
