"""With a seed, ids and log-probabilities are the same to the bit, whatever else is going on."""

from unittest.mock import patch

import pytest
from msgspec import structs

from inkstream import GenerateOptions
from inkstream.backends.choice import create_backend
from inkstream.backends.interface import pending_token
from inkstream.backends.state import StateLayout
from tests.support.backends import Watched, model_on, random_ids
from tests.support.families import FAMILIES, tiny_family
from tests.support.models import module_and_spec
from tests.support.serving import Gate
from tests.support.speculation import eager_drafts

SYSTEM = random_ids(200)
COMMON = {"max_new_tokens": 24, "logprobs": 5, "ignore_eos": True}
REQUESTS = [
    (SYSTEM + random_ids(length, seed), GenerateOptions(seed=seed, **COMMON, **fields))
    for seed, (length, fields) in enumerate(
        [
            (101, {}),
            (7, {"temperature": 0.8, "top_k": 40}),
            (285, {"top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5}),
            (56, {"temperature": 0, "no_repeat_ngram_size": 2}),
            (300, {"min_p": 0.05}),  # outgrows the context, so that its window slides
            (130, {"logit_bias": {5: 3.0}}),
        ],
        start=1,
    )
]
LEAST_ROWS = sum(len(prompt) + COMMON["max_new_tokens"] - 1 for prompt, _ in REQUESTS)


class Overlapped(Watched):
    """Has the engine plan each step before it knows the last one's tokens, as on a GPU."""

    asynchronous = True

    def launch(self, step):
        spans = [
            structs.replace(
                span, tokens=[each if each >= 0 else self._drawn[each] for each in span.tokens]
            )
            for span in step.spans
        ]
        step.make_draws()
        results = super().launch(step._replace(spans=spans, make_draws=None))
        self._drawn = {pending_token(index): each.token for index, each in enumerate(results())}
        return results


@pytest.fixture(scope="module", params=["gpt2", "llama", "qwen3", *FAMILIES])
def start(request, tuned_backend):
    """Makes the same model again, with a `Gate` and a `Watched` back end."""
    if request.param in FAMILIES:
        _, spec, weights = tiny_family(request.param)
    else:
        module, spec = module_and_spec(request.param)
        weights = module.state_dict()

    def start(threads=1, overlapped=False, drafting=False, **limits):
        gate, asked = Gate(), {"threads": threads, "speculation": "auto" if drafting else "off"}
        backend = create_backend(spec, weights, **asked, **tuned_backend)
        assert bool(backend.speculation) == drafting
        if overlapped and not backend.asynchronous:
            backend = Overlapped(backend)
        model = model_on(gate.around(Watched(backend, **limits)))
        model.gate = gate
        return model

    start.layout = StateLayout(spec, 1)
    with eager_drafts():
        yield start


def together(model, requests=REQUESTS, cache_scope=None):
    model.gate.allow(0)
    futures = [model.engine.submit(*request, cache_scope=cache_scope) for request in requests]
    model.gate.open()
    return [future.result() for future in futures]


def answers(completions):
    return [completion.tokens for completion in completions]


@pytest.fixture(scope="module")
def alone(start):
    with start() as model:
        return answers(model.engine.submit(*request).result() for request in REQUESTS)


def test_in_a_crowd(start, alone):
    others = [(random_ids(n, n), GenerateOptions(max_new_tokens=20 + n)) for n in range(1, 41)]
    with start() as model:
        assert answers(together(model, others + REQUESTS[::-1]))[:-7:-1] == alone
        assert max(map(len, model.engine.backend.steps)) > 16


@pytest.mark.parametrize(
    "settings",
    [{"chunk_tokens": n} for n in (1, 7, 16, 61)] + [{"threads": n} for n in (2, 3)],
    ids=str,
)
def test_for_any_chunk_size_or_thread_count(start, alone, settings):
    with start(**settings) as model:
        assert answers(together(model, REQUESTS[:4])) == alone[:4]
        longest = max(map(max, model.engine.backend.steps))
    assert longest == settings.get("chunk_tokens", longest)


def test_without_the_cache(start, alone):
    uncached = [(ids, options.model_copy(update={"use_cache": False})) for ids, options in REQUESTS]
    with start() as model:
        assert answers(together(model, uncached, cache_scope="")) == alone
        assert model.engine.backend.rows > 20 * LEAST_ROWS


@pytest.mark.parametrize("drafting", [False, True], ids=["plain", "drafting"])
@pytest.mark.parametrize(("cache_scope", "pages"), [(None, 33), ("", 21)], ids=["own", "shared"])
def test_after_preemption(start, alone, cache_scope, pages, drafting, tuned_backend):
    """The first two prompts fit the pool together, but their answers do not."""
    if drafting and tuned_backend["device"] == "cuda":
        pytest.skip("an asynchronous back end never drafts")
    if drafting and not start.layout.rewinds:
        pytest.skip("a delta rule is never drafted for")
    if start.layout.pages:  # with no snapshot at their fork, the prompts share nothing
        with start() as model:
            pages = 33 + 2 * model.engine.backend.capacity.state_pages
    with start(pages=pages, drafting=drafting) as model:
        scheduler = model.engine._loop.scheduler
        with patch.object(scheduler, "_preempt", wraps=scheduler._preempt) as preempt:
            completions = together(model, REQUESTS[:2], cache_scope)
        assert preempt.called
    assert answers(completions) == alone[:2]


@pytest.mark.parametrize("overlapped", [False, True], ids=["plain", "overlapped"])
def test_with_a_cold_and_a_warm_prefix_cache(start, alone, overlapped):
    with start(overlapped=overlapped) as model:
        cold, warm = (together(model, cache_scope="") for _ in range(2))
    assert answers(cold) == answers(warm) == alone
    assert sorted(each.usage.cached_tokens for each in cold)[3:] == [192] * 3
    longest = 464 if start.layout.pages else 480  # a snapshot keeps its distance from the end
    assert [each.usage.cached_tokens for each in warm] == [288, 192, longest, 240, 0, 320]


def test_when_pages_written_while_decoding_serve_the_next_turn(start):
    prompt, options = REQUESTS[0]
    with start() as model:
        first = model.generate(prompt, options)
        history = prompt + [token.id for token in first.tokens]
        warm = model.generate(history, options)
        assert warm.usage.cached_tokens in ((288, 320) if start.layout.pages else (320,))
        assert warm.tokens == model.engine.submit(history, options).result().tokens


@pytest.mark.parametrize("mode", [{"drafting": True}, {"overlapped": True}], ids=str)
def test_when_snapshots_are_taken_along_an_answer_and_evicted(start, alone, mode, tuned_backend):
    drafts = start.layout.rewinds and tuned_backend["device"] == "cpu"
    if not start.layout.pages or ("drafting" in mode and not drafts):
        pytest.skip("needs a state, and for drafts one that can be wound back")
    with start() as model:
        pages = 40 + 3 * model.engine.backend.capacity.state_pages
    with start(pages=pages, **mode) as model:
        model.engine._loop.scheduler._snapshots._interval = 1
        for _ in range(2):
            assert answers(together(model, cache_scope="")) == alone
        prompt, options = random_ids(20), REQUESTS[1][1].model_copy(update={"max_new_tokens": 90})
        history = prompt + [token.id for token in model.generate(prompt, options).tokens]
        warm = model.generate(history, options)
        assert warm.usage.cached_tokens > 64
        assert warm.tokens == model.engine.submit(history, options).result().tokens


def test_on_real_gpt2(gpt2):
    prompt, options = gpt2.tokenizer.encode(str(list(range(100)))), REQUESTS[1][1]
    options = options.model_copy(update={"max_new_tokens": 3})
    alone = gpt2.engine.submit(prompt, options).result()
    for length in (3, 11, 37):
        gpt2.engine.submit(prompt[:length], GenerateOptions(max_new_tokens=8), cache_scope="crowd")
    crowded = gpt2.engine.submit(prompt, options, cache_scope="crowd").result()
    assert crowded.usage.cached_tokens == 32
    assert crowded.tokens == alone.tokens
