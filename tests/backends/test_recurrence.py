"""The state of LFM2's convolutions and of Qwen3.5's delta rule, against transformers."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from inkstream import GenerateOptions, load
from inkstream.backends.choice import create_backend
from inkstream.backends.interface import MEBIBYTE, MOST_DRAFTS, PAGE_SIZE, PageCopy, Span, Step
from inkstream.errors import ContextLengthError, DeviceError
from inkstream.sampling.draw import Draw
from tests.support.backends import assert_close, logits_of, model_on, random_ids, state_of
from tests.support.checkpoints import save_random
from tests.support.families import FAMILIES, tiny_family
from tests.support.models import VOCABULARY
from tests.support.speculation import eager_drafts

HYBRIDS = ["lfm2", "qwen3_5_text"]


def backend_of(kind, **settings):
    return closing(create_backend(*tiny_family(kind)[1:], **settings))


def check_ragged_steps_and_copies(backend, oracle):
    first, other = random_ids(19, seed=1), random_ids(3, seed=2)
    fork = first[:16] + random_ids(2, seed=3)
    a, b, c = (state_of(backend, index) for index in range(3))
    backend.launch(Step([Span(first[:16], 0, [2], a), Span(other[:1], 0, [4], b)], [], []))
    turned = c[1:] + c[:1]
    spans = [Span(other[1:2], 1, [4], b), Span(first[16:], 16, [2, 0], a)]
    spans.append(Span(fork[16:], 16, [2, 1], turned))
    copies = [PageCopy(a, c), PageCopy(c, turned)]
    backend.launch(Step(spans, [0, 3, 5], [Draw(VOCABULARY)] * 3, copies))()
    expected = [oracle(torch.tensor([ids])).logits[0, -1] for ids in (other[:2], first, fork)]
    assert_close(backend.logits().cpu(), torch.stack(expected), backend.precision)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_each_span_moves_on_its_own_state_and_a_copy_serves_another(kind, any_backend):
    with backend_of(kind, **any_backend) as backend:
        check_ragged_steps_and_copies(backend, tiny_family(kind)[0])


def test_wrong_drafts_leave_no_trace_in_a_convolution(tuned_backend):
    with backend_of("lfm2", **tuned_backend) as backend:
        ids, state, rows = random_ids(12), state_of(backend, 0), []
        for place, token in enumerate(ids):
            span = Span([token, *[7] * MOST_DRAFTS], place, [0, 1], state)
            backend.launch(Step([span], [0], [Draw(VOCABULARY)]))()
            rows.append(backend.logits().cpu())
        assert torch.equal(torch.cat(rows), logits_of(backend, ids))


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_sequence_inherits_nothing_from_the_last_owner_of_its_pages(kind, any_backend):
    _, spec, weights = tiny_family(kind)
    embedding, ids = weights["token_embedding.weight"], random_ids(9)
    poisoned = embedding.index_fill(0, torch.tensor(VOCABULARY - 1), torch.nan)
    weights = {"head.weight": embedding} | weights | {"token_embedding.weight": poisoned}
    with closing(create_backend(replace(spec, tied_head=False), weights, **any_backend)) as backend:
        clean = logits_of(backend, ids)
        assert logits_of(backend, [VOCABULARY - 1] * 9).isnan().all()
        assert torch.equal(logits_of(backend, ids), clean)


@pytest.mark.parametrize(("kind", "drafts"), [("lfm2", True), ("qwen3_5_text", False)])
def test_only_a_state_that_can_be_wound_back_is_drafted_for(kind, drafts):
    with eager_drafts(), backend_of(kind, device="cpu") as backend:
        assert bool(backend.speculation) == drafts


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("lfm2", {"hidden_size": 216, "conv_L_cache": 4, "conv_bias": False}),
        ("lfm2", {"full_attn_idxs": [], "conv_L_cache": 1, "block_auto_adjust_ff_dim": False}),
        ("qwen3_5_text", {"full_attention_interval": 3, "attention_bias": True}),
    ],
    ids=["several groups of channels", "no attention", "gated attention last"],
)
def test_other_shapes_generate_what_transformers_does(kind, settings, tmp_path):
    oracle, ids = save_random(tmp_path, kind, **FAMILIES[kind] | settings), random_ids(20)
    for precision in (32, 16):
        with load(tmp_path, device="cpu", precision=precision) as model:
            done = model.generate(ids, max_new_tokens=5, temperature=0, logprobs=0, ignore_eos=True)
        drawn = [token.id for token in done.tokens]
        logits = oracle(torch.tensor([ids + drawn]), use_cache=False).logits[0, 19:-1]
        expected = logits.log_softmax(-1)[range(5), drawn].tolist()
        assert [token.logprob for token in done.tokens] == pytest.approx(expected, abs=0.02)


def test_states_count_against_the_size_of_the_cache(any_backend):
    with backend_of("qwen3_5_text", kv_cache_mb=1, **any_backend) as backend:
        state_bytes = 4 * 2 * 4 * 96 * 96
        assert backend.capacity.state_pages / backend.pages >= state_bytes / MEBIBYTE
    _, spec, weights = tiny_family("qwen3_5_text")
    large = replace(spec.layers[0], mixer=replace(spec.layers[0].mixer, heads=100))
    with pytest.raises(DeviceError, match="Raise kv_cache_mb"):
        create_backend(replace(spec, layers=(large,)), weights, kv_cache_mb=1, device="cpu")


def test_a_prompt_is_refused_unless_it_fits_beside_its_state():
    backend = create_backend(*tiny_family("qwen3_5_text")[1:], device="cpu")
    backend.pages = backend.capacity.state_pages + 2
    with model_on(backend) as model:
        options = GenerateOptions(max_new_tokens=1)
        assert model.generate(random_ids(2 * PAGE_SIZE), options).usage.completion_tokens == 1
        with pytest.raises(ContextLengthError, match="holds 32"):
            model.generate(random_ids(2 * PAGE_SIZE + 1), options)


@pytest.mark.parametrize(
    "fields", [{"key_size": 24}, {"value_size": 0}, {"key_heads": 3}, {"taps": 1.5}], ids=str
)
def test_a_delta_rule_that_would_send_kernels_out_of_bounds_is_refused(fields):
    with pytest.raises(ValueError, match=str(*fields.values())):
        replace(tiny_family("qwen3_5_text")[1].layers[0].mixer, **fields)
