"""Driving a back end by hand, narrowing or replacing one, and how accurate each must be."""

from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace
from typing import NamedTuple

import torch

from inkstream import GPT, LanguageModel
from inkstream.backends.choice import create_backend
from inkstream.backends.interface import Capacity, Span, Step, pages_for
from inkstream.engine.engine import Engine
from inkstream.sampling.draw import Draw, Drawn
from inkstream.spec import spec_of
from inkstream.text.tokenizer import Tokenizer
from tests.support.models import END_OF_TEXT, TINY, VOCABULARY, byte_tokenizer

LONGEST_SPAN = 128


class Tolerance(NamedTuple):
    atol: float
    """With `rtol`, for each logit of a tiny random model."""
    rtol: float
    mean_kl: float
    """From float32, for a real model on real text."""
    near_tie: float = 0.0
    """How far below float32's largest logit a real model's greedy token may be."""


TOLERANCES = {
    32: Tolerance(2e-5, 2e-4, 1e-8),
    16: Tolerance(1e-2, 2e-3, 5e-5),
    8: Tolerance(0.2, 2e-2, 2e-3, near_tie=0.1),
}
"""By precision."""


def assert_close(actual, expected, precision):
    tolerance = TOLERANCES[precision]
    torch.testing.assert_close(actual, expected, atol=tolerance.atol, rtol=tolerance.rtol)


def random_ids(count, seed=0):
    """Ids of the byte tokenizer, without its end-of-text token."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(END_OF_TEXT, [count], generator=generator).tolist()


def logits_of(backend, ids, lengths=(LONGEST_SPAN,)):
    """The logits [T, V] after each of `ids`, fed in spans of these lengths in turn."""
    pages = list(reversed(range(pages_for(len(ids)))))
    state = state_of(backend, 0)
    rows, start, lengths = [], 0, cycle(lengths)
    while tokens := ids[start : start + next(lengths)]:
        draws = [Draw(backend.vocab_size)] * len(tokens)
        backend.launch(Step([Span(tokens, start, pages, state)], list(range(len(tokens))), draws))()
        rows.append(backend.logits().cpu())
        start += len(tokens)
    return torch.cat(rows)


def state_of(backend, index):
    """Pages for the state of one of several sequences, from the end of the pool."""
    size = backend.capacity.state_pages
    return [backend.pages - 1 - index * size - page for page in range(size)]


def constant_backend(row, **settings):
    """A back end whose logits are always `row`: its head is zero, with that bias."""
    config = replace(TINY, vocab_size=len(row), layers=1, tied_head=False, head_bias=True)
    weights = GPT(config).state_dict()
    weights["head.weight"].zero_()
    weights["head.bias"].copy_(row)
    return create_backend(spec_of(config), weights, **settings)


def carry_out(backend, draws):
    """The result of each draw, on a `constant_backend`."""
    results = []
    for first in range(0, len(draws), LONGEST_SPAN):
        some = draws[first : first + LONGEST_SPAN]
        span = Span([0] * len(some), 0, list(range(pages_for(len(some)))))
        results += backend.launch(Step([span], list(range(len(some))), some))()
    return results


def scripted_backend(script):
    """A back end with no model, which answers each draw with the next of the ids in `script`."""
    script = iter(script)

    def launch(step):
        drawn = [Drawn(next(script)) for _ in step.draws]
        return lambda: drawn

    return SimpleNamespace(
        context=TINY.max_positions,
        vocab_size=TINY.vocab_size,
        capacity=Capacity(max_batch=1, chunk_tokens=LONGEST_SPAN),
        pages=pages_for(TINY.max_positions),
        asynchronous=False,
        speculation=None,
        launch=launch,
        close=lambda: None,
    )


def model_on(backend, tokenizer=None):
    """A `LanguageModel` around any back end, by default with the byte tokenizer."""
    tokenizer = tokenizer or Tokenizer(byte_tokenizer(), VOCABULARY, END_OF_TEXT, [END_OF_TEXT])
    return LanguageModel("test", Engine(backend, tokenizer))


class Watched:
    """Notes a back end's steps, and may show the engine fewer pages or a smaller chunk."""

    def __init__(self, backend, pages=None, **capacity):
        self._backend = backend
        self.pages = pages or backend.pages
        self.capacity = replace(backend.capacity, **capacity)
        self.steps = []
        """For each step, the length of each of its spans."""

    def __getattr__(self, name):
        return getattr(self._backend, name)

    @property
    def rows(self):
        """How many tokens have been computed."""
        return sum(map(sum, self.steps))

    def launch(self, step):
        self.steps.append([len(span.tokens) for span in step.spans])
        return self._backend.launch(step)
