from functools import cache

import pytest

from tests.chat.families import FAMILIES, Speaker


@pytest.fixture(scope="module")
def speakers():
    """A function from a family's name and the spelling of its markers to a `Speaker`."""
    made = []

    @cache
    def speaker(family, spelling="added", pieces=()):
        made.append(Speaker.of(*FAMILIES[family], spelling, pieces))
        return made[-1]

    yield speaker
    for each in made:
        each.model.close()
