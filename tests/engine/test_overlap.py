"""The step loop on an asynchronous back end, which runs a step only when its result is awaited."""

import zlib
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inkstream import GenerateOptions
from inkstream.backends.interface import PAGE_SIZE, Capacity
from inkstream.engine.loop import StepLoop
from inkstream.engine.request import Call, Request, Submission
from inkstream.errors import EngineError
from inkstream.lengths import Lengths
from inkstream.sampling.draw import NO_TOKEN, Drawn
from inkstream.sampling.rules import SamplingRules
from inkstream.text.tokenizer import Tokenizer
from tests.support.backends import random_ids
from tests.support.models import END_OF_TEXT, VOCABULARY, byte_tokenizer

CONTEXT = 64
TOKENIZER = Tokenizer(byte_tokenizer(), VOCABULARY, END_OF_TEXT, [END_OF_TEXT])


def checksum(window):
    """A model in which any wrong token, position or page changes what follows."""
    return zlib.crc32(repr(window).encode()) % END_OF_TEXT


def continuation(prompt, count, model=checksum):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model(tokens[-CONTEXT:]))
    return tokens[len(prompt) :]


class LateBackend:
    """Its pages hold tokens in place of keys and values, and `model` reads them back."""

    asynchronous = True
    speculation = None
    context = CONTEXT

    def __init__(self, model=checksum, pages=16):
        self.capacity = Capacity(max_batch=3, chunk_tokens=24)
        self.pages = pages
        self.events, self.draws = [], []
        self._model = model
        self._slots = {}
        self._queue = deque()
        self._last_drawn = []

    def launch(self, step):
        self.events.append("launch")
        drawn = []
        spans = [(span.tokens, span.start, list(span.pages)) for span in step.spans]
        self._queue.append((spans, step.drawn_rows, drawn))
        step.make_draws()
        self.draws += step.draws

        def wait():
            self.events.append("wait")
            while any(queued[-1] is drawn for queued in self._queue):
                self._run(*self._queue.popleft())
            return drawn

        return wait

    def _run(self, spans, drawn_rows, drawn):
        windows = []
        for tokens, start, pages in spans:
            slots = [(page, slot) for page in pages for slot in range(PAGE_SIZE)]
            for position, token in enumerate(tokens, start):
                known = token if token >= 0 else self._last_drawn[-1 - token].token
                self._slots[slots[position]] = known
                windows.append(slots[: position + 1])
        drawn += [Drawn(self._model([*map(self._slots.get, windows[row])])) for row in drawn_rows]
        self._last_drawn = drawn


def start(loop, prompt, on_token=None, **fields):
    options = GenerateOptions(**{"max_new_tokens": 8, **fields})
    rules = SamplingRules(options, VOCABULARY, [END_OF_TEXT])
    call = Call(rules, TOKENIZER, Lengths(CONTEXT, CONTEXT), cache_scope="")
    request = Request(Submission(prompt, on_token), call)
    loop.add(request, submitted_at=0)
    return request


def drain(loop):
    while not loop.idle:
        loop.step()
    assert loop.scheduler.pool.available == loop.scheduler.pool.size


def ids(request):
    return [token.id for token in request.future.result(0).tokens]


def test_a_step_is_launched_before_the_one_before_it_is_delivered():
    loop = StepLoop(backend := LateBackend())
    request = start(loop, [1, 2], max_new_tokens=3)
    drain(loop)
    assert backend.events == ["launch", "launch", "wait", "launch", "wait", "wait"]
    assert ids(request) == continuation([1, 2], 3)


def test_a_draw_that_needs_the_token_before_it_has_it_and_is_overlapped_too():
    loop = StepLoop(backend := LateBackend())
    request = start(loop, [1, 2], max_new_tokens=3, frequency_penalty=1.0)
    drain(loop)
    assert backend.events == ["launch", "launch", "wait", "launch", "wait", "wait"]
    assert backend.draws[-1].adjustments["token"].tolist() == ids(request)[:2]


@pytest.mark.parametrize("last", [END_OF_TEXT, NO_TOKEN], ids=["end-of-text", "no-token"])
def test_the_step_in_flight_is_dropped_when_a_request_ends(last):
    def model(window):
        return last if window[0] == 1 and len(window) == 5 else checksum(window)

    loop, seen = StepLoop(LateBackend(model)), []
    ending, other = start(loop, [1, 2], seen.append), start(loop, [3, 4])
    drain(loop)
    assert ids(other) == continuation([3, 4], 8)
    if last == END_OF_TEXT:
        assert [token.id for token in seen] == ids(ending) == continuation([1, 2], 4, model)
        assert ending.future.result().finish_reason == "eos"
    else:
        assert len(seen) == 3
        assert isinstance(ending.future.exception(0), EngineError)


def test_pages_cancelled_in_flight_go_to_the_next_request_unharmed():
    loop, seen = StepLoop(LateBackend(pages=1)), []
    cancelled, waiting = start(loop, [1, 2], seen.append), start(loop, [3, 4])
    for _ in range(3):
        loop.step()
    cancelled.future.cancel()
    loop.remove(cancelled)
    drain(loop)
    assert len(seen) == 2  # the third was in flight
    assert ids(waiting) == continuation([3, 4], 8)


@settings(max_examples=150)
@given(
    pages=st.integers(CONTEXT // PAGE_SIZE, 10),
    jobs=st.lists(
        st.tuples(
            st.tuples(st.integers(0, 1), st.integers(1, 70), st.integers(0, 20)),
            st.fixed_dictionaries(
                {
                    "max_new_tokens": st.integers(1, 40),
                    "use_cache": st.booleans(),
                    "presence_penalty": st.sampled_from([0.0, 0.0, 1.0]),
                }
            ),
            st.integers(0, 12),
            st.booleans(),
        ),
        max_size=7,
    ),
)
def test_any_mix_of_preemption_sharing_sliding_and_cancelling_gives_the_same_tokens(pages, jobs):
    loop, requests = StepLoop(LateBackend(pages=pages)), []
    for (text, length, quoted), fields, steps, cancel in jobs:
        prompt = random_ids(length, seed=text)
        prompt += continuation(prompt, quoted)  # may find pages that another request generated
        request = start(loop, prompt, **fields)
        for _ in range(steps):
            loop.step()
        if cancel and request.future.cancel():
            loop.remove(request)
        else:
            requests.append((request, continuation(prompt, fields["max_new_tokens"])))
    drain(loop)
    for request, expected in requests:
        assert ids(request) == expected
