"""Making a tiny model draft as a large one would, and drafting badly on purpose."""

from contextlib import contextmanager
from random import Random
from unittest.mock import patch

from inkstream.backends.cost import WeightCost
from inkstream.backends.cpu import speculation
from inkstream.engine.speculation.pace import Pace
from inkstream.sampling.draw import NO_TOKEN


@contextmanager
def eager_drafts():
    """Back ends that are made meanwhile speculate, and deem a draft all but free."""
    slow = WeightCost(10**6, 1)
    with (
        patch.object(speculation, "CACHED_BYTES", 0),
        patch.dict(speculation.WEIGHT_COSTS, {16: slow, 8: slow}),
        patch.object(Pace, "learn"),
    ):
        yield


def spoil_drafts(backend, share, seed=0, meanwhile=lambda: None):
    """So many of the copy's guesses become any token, or none."""
    random, draft = Random(seed), backend.speculation.draft

    def spoilt(step):
        meanwhile()
        return [
            (random.randrange(NO_TOKEN, draw.vocabulary), 9.0) if random.random() < share else own
            for own, draw in zip(draft(step), step.draws, strict=True)
        ]

    backend.speculation.draft = spoilt
    return backend
