"""The CUDA back end under Triton's interpreter, in the process that test_kernels.py starts."""

import gc
import math
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs
from torch.nn.functional import linear

from inkstream import GenerateOptions, generate
from inkstream.backends.cuda import messages, operations
from inkstream.backends.cuda.backend import KV_SHARE, CudaBackend
from inkstream.backends.cuda.messages import SEGMENT
from inkstream.backends.cuda.operations import SAMPLER_TILE, Operations, Rows
from inkstream.backends.cuda.self_check import check_graphs
from inkstream.backends.cuda.tuning import Tiling, Tuning
from inkstream.backends.decoder import Attention, Linear
from inkstream.backends.interface import PAGE_SIZE, Capacity, Span, Step, pages_for, pending_token
from inkstream.backends.packed_draws import pack_draws, unpack_results
from inkstream.functional import activate, causal_attention, split_heads
from inkstream.sampling.draw import ADJUSTMENT, NO_TOKEN, Draw
from inkstream.sampling.noise import noise_key
from inkstream.sampling.reference import draw_token
from inkstream.spec import layer_spec_of, spec_of
from tests.backends.cuda.interpreter import InterpretedGpu
from tests.backends.test_draws import random_draw
from tests.backends.test_recurrence import HYBRIDS, check_ragged_steps_and_copies
from tests.support.backends import assert_close, logits_of, model_on, random_ids, state_of
from tests.support.embedding import expected_vector, pooled_by, text_ids, tiny_embedder
from tests.support.families import FAMILIES, tiny_family, tiny_long_rope
from tests.support.models import TINY, VARIANTS, VOCABULARY, module_and_spec, random_gpt

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # numpy, in the interpreter's max

ONE_LAYER = replace(TINY, layers=1)
GREEDY = Draw(VOCABULARY)


def backend_for(model, spec=None, max_batch=4, **gpu):
    capacity = Capacity(max_batch, chunk_tokens=32)
    spec = spec or spec_of(model.config)
    backend = CudaBackend(spec, model.state_dict(), capacity, InterpretedGpu(**gpu))
    for layer in backend._ops.pool:
        layer.fill_(math.nan)  # as a page's last owner may have left it
    return backend


class Bench:
    """Runs single operations on one step's inputs."""

    def __init__(self, config, step, tuning=Tuning()):  # noqa: B008
        self.gpu = InterpretedGpu()
        self.ops = Operations(self.gpu, spec_of(config), Capacity(4, chunk_tokens=124), tuning)
        draws, extras = pack_draws(step)
        self._extras = np.frombuffer(extras, np.int32)
        records = messages.pack_records(draws, self._extras.ctypes.data)
        self.ops.draws[: len(records)] = records
        bucket, words = messages.pack_inputs(step.spans, step.drawn_rows, self.ops.block_rows)
        self.ops.inputs[: len(words)] = words
        self.ops.select(bucket)

    def run(self, operation, values, *arguments):
        results, rows = [], Rows(values, torch.tensor([len(values)], dtype=torch.int32))
        with self.gpu.active():
            self.gpu.record(lambda: results.append(operation(rows, *arguments)))()
        self.gpu.finish()
        return results[0] and results[0].values[: len(values)].float()


def span_of(rows):
    return Span([0] * rows, 0, list(range(pages_for(rows))))


@pytest.mark.parametrize("variant", [*VARIANTS, "uneven"])
def test_ragged_steps_match_the_module(variant):
    model, spec = module_and_spec(variant)
    backend = backend_for(model, spec)
    first, other = random_ids(17, seed=1), random_ids(3, seed=2)
    fork = first[:16] + random_ids(2, seed=3)  # reads a page that the same step writes
    backend.launch(Step([Span(other[:2], 0, [4])], [], []))
    spans = [Span(other[2:], 2, [4]), Span(first, 0, [6, 0]), Span(fork[16:], 16, [6, 2])]
    drawn = backend.launch(Step(spans, [0, 17, 19], [GREEDY] * 3))()
    expected = [model(torch.tensor([ids]))[0, -1] for ids in (other, first, fork)]
    assert_close(backend.logits(), torch.stack(expected), 16)
    assert [each.token for each in drawn] == backend.logits().argmax(-1).tolist()


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_matches_transformers_past_its_window(kind, monkeypatch):
    if kind in ("phi3", "gemma4_text"):
        monkeypatch.setattr(operations, "LARGEST_ROPE_TABLE", 0)
    (oracle, spec, weights), ids = tiny_family(kind), random_ids(23)
    backend = CudaBackend(spec, weights, Capacity(1, chunk_tokens=32), InterpretedGpu())
    backend.launch(Step([Span(ids, 0, [3, 1], state_of(backend, 0))], [2, 22], [GREEDY] * 2))()
    assert_close(backend.logits(), oracle(torch.tensor([ids])).logits[0, [2, 22]], 16)


def test_a_short_and_a_long_sequence_turn_by_their_own_frequencies_in_one_step():
    (oracle, spec, weights), ids = tiny_long_rope(6), random_ids(9)
    backend = CudaBackend(spec, weights, Capacity(2, chunk_tokens=30), InterpretedGpu())
    spans = [Span(ids[:6], 0, [0]), Span(ids, 0, [1], rope_offset=spec.rope_switch)]
    backend.launch(Step(spans, [5, 14], [GREEDY] * 2))()
    expected = [oracle(torch.tensor([span.tokens])).logits[0, -1] for span in spans]
    assert_close(backend.logits(), torch.stack(expected), 16)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_states_are_right_and_the_same_bits_in_a_prompt_and_in_decoding(kind):
    (oracle, spec, weights), ids = tiny_family(kind), random_ids(3)
    backend = CudaBackend(spec, weights, Capacity(3, chunk_tokens=29), InterpretedGpu())
    backend._ops.whole_pages.fill_(math.nan)
    check_ragged_steps_and_copies(backend, oracle)
    assert torch.equal(logits_of(backend, ids), logits_of(backend, ids, lengths=(1,)))


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_embedding_models_match_transformers(kind):
    texts = [text_ids(3, seed=1), text_ids(5, seed=2)]
    backend = CudaBackend(*tiny_embedder(kind)[1:], Capacity(2, chunk_tokens=8), InterpretedGpu())
    expected = torch.stack([expected_vector(kind, ids) for ids in texts])
    assert_close(pooled_by(backend, texts), expected, 16)


def test_gemmas_activations_may_pass_the_range_of_float16():
    oracle, spec, weights = tiny_family("gemma3_text")
    weights, ids = dict(weights), random_ids(3)
    fc1 = weights["blocks.0.mlp.fc1.weight"].clone()
    fc1[len(fc1) // 2 :] *= 2**16  # which the norm after the MLP undoes
    weights["blocks.0.mlp.fc1.weight"] = fc1
    backend = CudaBackend(spec, weights, Capacity(1, chunk_tokens=32), InterpretedGpu())
    assert_close(logits_of(backend, ids), oracle(torch.tensor([ids])).logits[0], 16)


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_products_are_right_and_the_same_in_every_tiling(gated):
    torch.manual_seed(0)
    config = replace(TINY, mlp_dimension=70, gated_mlp=gated)
    x, weight = torch.randn(70, 300).half(), (torch.randn(140 if gated else 70, 300) / 17).half()
    layer = Linear(weight, torch.randn(len(weight)), activation=layer_spec_of(config).mlp)

    def product(rows, **tuning):
        bench = Bench(config, Step([span_of(len(rows))], [], []), Tuning(**tuning))
        return bench.run(bench.ops.linear, rows, layer)

    many, few = product(x), product(x[-3:])
    expected = activate(linear(x.float(), weight.float(), layer.bias), layer.activation)
    torch.testing.assert_close(many, expected, atol=1e-4, rtol=1e-3)
    assert torch.equal(few, many[-3:])
    assert torch.equal(product(x, many_rows=[Tiling(128, 128, 64, 8, 3)]), many)


def attend_after(config, qkv, spans, first_page=0, **changes):
    """Attention for the `(start, stop)` spans of one sequence, whose past is put in the pool."""
    pages = [first_page + page for page in reversed(range(pages_for(len(qkv))))]
    step = Step([Span([0] * (stop - start), start, pages) for start, stop in spans], [], [])
    bench = Bench(config, step)
    bench.ops.allocate_pool(first_page + len(pages))
    pool, spec = bench.ops.pool[0], replace(layer_spec_of(config).mixer, scale=0.25, **changes)
    window = spec.window
    pool[first_page:] = math.nan
    past = torch.arange(max(0, spans[0][0] - window + 1) if window else 0, spans[0][0])
    keys_and_values = torch.stack(split_heads(qkv[past], spec)[1:]).permute(2, 1, 0, 3)
    pool[torch.tensor(pages)[past // PAGE_SIZE], :, :, past % PAGE_SIZE] = keys_and_values.half()
    rows = qkv[spans[0][0] : spans[-1][1]]
    return bench.run(bench.ops.attend, rows, Attention(spec, 0, None, None))


@pytest.mark.parametrize(
    ("edge", "window"),
    [
        (64, None),
        (SEGMENT, None),
        (9 * SEGMENT, None),
        (64, 1),
        (SEGMENT, 2),
        (9 * SEGMENT, SEGMENT + 64),
    ],
)
def test_attention_across_an_edge_is_right_and_the_same_however_the_rows_are_cut(edge, window):
    torch.manual_seed(edge)
    config = replace(ONE_LAYER, heads=3, kv_heads=1, dimension=48, max_positions=4096)
    qkv = torch.randn(edge + 3, 80)
    in_blocks = attend_after(config, qkv, [(edge - 30, edge + 3)], window=window)
    apart = attend_after(config, qkv, [(edge - 2, edge), (edge, edge + 3)], window=window)
    queries, keys, values = split_heads(qkv[None], layer_spec_of(config).mixer)
    expected = causal_attention(queries[:, :, -33:], keys, values, 0.25, window=window)[0]
    torch.testing.assert_close(in_blocks, expected, atol=2e-3, rtol=0)
    assert torch.equal(in_blocks[-5:], apart)


def test_an_encoders_rows_see_their_whole_span_across_segments():
    torch.manual_seed(0)
    config = replace(ONE_LAYER, heads=1, dimension=16)
    qkv = torch.randn(SEGMENT + 3, 48)
    mixed = attend_after(config, qkv, [(SEGMENT - 2, SEGMENT + 3)], causal=False)
    queries, keys, values = qkv.chunk(3, dim=1)
    expected = (queries[-5:] @ keys.T * 0.25).softmax(-1) @ values
    torch.testing.assert_close(mixed, expected, atol=2e-3, rtol=0)


def test_pages_past_two_to_the_31_numbers():
    """The pool's other pages are never touched, so they take no memory."""
    torch.manual_seed(0)
    qkv, far = torch.randn(20, 96), 2**31 // (2 * PAGE_SIZE * ONE_LAYER.key_width)
    near = attend_after(ONE_LAYER, qkv, [(18, 20)])
    assert torch.equal(attend_after(ONE_LAYER, qkv, [(18, 20)], first_page=far), near)


def test_logits_are_the_same_bits_in_a_prompt_and_in_decoding():
    backend, ids = backend_for(random_gpt(replace(VARIANTS["qwen3"], layers=1))), random_ids(3)
    assert torch.equal(logits_of(backend, ids), logits_of(backend, ids, lengths=(1,)))


def sample(row, draws):
    config = replace(TINY, vocab_size=len(row))
    step = Step([span_of(len(draws))], list(range(len(draws))), draws)
    bench = Bench(config, step)
    tile = min(SAMPLER_TILE, 1 << max(7, (len(row) - 1).bit_length()))
    logits = torch.full((len(draws), -(-len(row) // tile) * tile), math.nan)
    logits[:, : len(row)] = torch.as_tensor(row)
    bench.run(bench.ops.draw, logits[:, : len(row)])
    return unpack_results(step, bench.ops.results[: len(draws)].numpy())


def assert_draws_match(row, draws):
    row = torch.as_tensor(row, dtype=torch.float32)
    for draw, drawn in zip(draws, sample(row, draws), strict=True):
        expected = draw_token(row, draw)
        assert drawn.token == expected.token, draw
        assert drawn.logprob == pytest.approx(expected.logprob, abs=2e-5)
        assert np.allclose(drawn.alternatives or [], expected.alternatives or [], 0, 2e-5)


@pytest.mark.parametrize(("width", "vocabulary"), [(3, 3), (333, 301), (8200, 8190)])
@pytest.mark.parametrize("ties", [False, True], ids=["distinct", "ties"])
def test_mixed_draws_match_the_reference(width, vocabulary, ties):
    random = np.random.default_rng([width, ties])
    row = random.normal(0 if ties else -20, 3, width)
    draws = [random_draw(random, vocabulary, noise_key(width, ties, each)) for each in range(8)]
    assert_draws_match(row.round() if ties else row, draws)


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.3}, {"min_p": 0.2}], ids=str)
def test_slices_race_apart_when_there_is_no_top_k(filters):
    width = 3 * SAMPLER_TILE - 5
    row = np.random.default_rng(0).normal(0, 2, width)
    mask = np.full(3 * SAMPLER_TILE // 32, 2**32 - 1, np.uint32)
    mask[: SAMPLER_TILE // 32] = 0  # a slice with no runner
    draws = [Draw(width, 0.9, key=noise_key(0, 0, each), **filters) for each in range(4)]
    assert_draws_match(row, [*draws, structs.replace(draws[0], mask=mask)])


def test_more_groups_and_adjustments_than_fit_one_tile():
    random, width = np.random.default_rng(0), 33 * SAMPLER_TILE
    row, adjustments = random.normal(0, 2, width), np.zeros(SAMPLER_TILE // 2, ADJUSTMENT)
    adjustments["token"] = random.choice(width, len(adjustments), replace=False)
    adjustments["penalty"], adjustments["shift"][-3:] = 1.5, 12
    row[-1] = 11
    assert_draws_match(row, [Draw(width, 2.0, 40, 0.9, key=1, logprobs=2, adjustments=adjustments)])


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ([0.0, 2.0, 2.0, 1.0], {"temperature": 0.0}),
        ([1.0, 2.0, 0.5, 1.0], {"top_k": 2}),
        ([-0.0, 0.0, -0.1, -0.0], {"top_k": 2, "top_p": 0.9}),
        ([1.0, 1.1, 0.9], {"top_p": 0.0}),
        ([3e38, -3e38, 0.0], {"temperature": 0.001, "top_p": 0.9}),
        ([50.0, -50.0, 0.0], {"temperature": 1e30}),
        ([9.0, 0.0, 9.0, 0.0], {"mask": np.uint32([0b1010]), "top_k": 3}),
        ([0.0, math.nan, 0.0], {"logprobs": 2}),
        ([0.0, math.inf, 0.0], {"temperature": 0.0}),
        ([0.0, 0.0, -math.inf], {"vocabulary": 2, "forced": 1}),
    ],
)
def test_draws_at_the_edges(row, fields):
    draws = [Draw(len(row), 1.0, key=noise_key(0, 0, each)) for each in range(2)]
    assert_draws_match(row, [structs.replace(draw, **fields) for draw in draws])


def test_the_engine_overlaps_steps_and_gets_the_modules_tokens():
    module, prompts = random_gpt(ONE_LAYER), [random_ids(2, seed=1), random_ids(3, seed=2)]
    options = [
        GenerateOptions(
            max_new_tokens=3, temperature=0, logit_bias={5: 100.0}, no_repeat_ngram_size=2
        ),
        GenerateOptions(max_new_tokens=4, temperature=0.8, top_k=40, seed=7, ignore_eos=True),
    ]
    with model_on(backend_for(module)) as model:  # built on this thread, and run on another
        futures = list(map(model.engine.submit, prompts, options))
        for prompt, own, future in zip(prompts, options, futures, strict=True):
            expected = generate(module, torch.tensor([prompt]), own)[0, len(prompt) :]
            assert [token.id for token in future.result().tokens] == expected.tolist()


def test_an_overflow_fails_its_own_row_and_its_pending_token_harms_nothing():
    model = random_gpt(replace(ONE_LAYER, tied_head=False)).requires_grad_(False)
    # Token 9 alone drives a key to minus infinity in float16, where a softmax could hide it.
    model.token_embedding.weight[:, 0] = model.position_embedding.weight[:, 0] = 0
    model.token_embedding.weight[9, 0] = 100
    qkv = model.blocks[0].attn.qkv
    qkv.weight[TINY.dimension, 0], qkv.weight[0], qkv.bias[0] = -30_000, 0, 1e-4
    backend = backend_for(model)
    first = backend.launch(Step([Span([9, 1], 0, [0]), Span([2], 0, [1])], [1, 2], [GREEDY] * 2))
    spans = [Span([pending_token(1)], 1, [1]), Span([pending_token(0)], 2, [0])]
    second = backend.launch(Step(spans, [0, 1], [GREEDY] * 2))
    (failed, fine), (following, _) = first(), second()
    assert failed.token == NO_TOKEN
    assert following.token == model(torch.tensor([[2, fine.token]]))[0, -1].argmax()


def test_an_overflow_does_not_spoil_a_page_before_it(monkeypatch):
    for module in (messages, operations):
        monkeypatch.setattr(module, "FEWEST_FOR_LARGE_BLOCKS", 16)
    model = random_gpt(replace(TINY, tied_head=False)).requires_grad_(False)
    model.token_embedding.weight[:, 0] = model.position_embedding.weight[:, 0] = 0
    model.token_embedding.weight[9, 0] = 100
    model.blocks[0].attn.qkv.weight[2 * TINY.dimension, 0] = -20_000
    backend, prefix = backend_for(model), list(range(20, 36))
    backend.launch(Step([Span(prefix[:10], 0, [0, 1])], [], []))()
    (failed,) = backend.launch(Step([Span([*prefix[10:], 9], 10, [0, 1])], [6], [GREEDY]))()
    (sharer,) = backend.launch(Step([Span([2], 16, [0, 2])], [0], [GREEDY]))()
    assert failed.token == NO_TOKEN
    assert sharer.token == model(torch.tensor([[*prefix, 2]]))[0, -1].argmax()


def test_a_back_end_that_was_built_in_inference_mode_runs_outside_it():
    with torch.inference_mode():
        backend = backend_for(random_gpt(ONE_LAYER))
    assert logits_of(backend, [1]).isfinite().all()


def test_the_check_at_a_start_passes_with_the_same_bits_in_each_graph(caplog):
    model = random_gpt(replace(ONE_LAYER, max_positions=32))
    backend = CudaBackend(
        spec_of(model.config), model.state_dict(), Capacity(2, 30), InterpretedGpu()
    )
    check_graphs(backend, spec_of(model.config), model.state_dict())
    assert len(backend.buckets) == 2
    assert not caplog.records


def test_closing_frees_the_weights_and_the_buffers():
    backend = backend_for(random_gpt(ONE_LAYER))
    held = [weakref.ref(each) for each in (*backend.matrices, *backend._ops._buffers.values())]
    backend.close()
    gc.collect()
    assert [each() for each in held] == [None] * len(held)


@pytest.mark.parametrize(("max_batch", "megabytes"), [(4, 50), (256, 370)])
def test_the_samplers_scratch_follows_the_batch(max_batch, megabytes):
    config, gpu = replace(ONE_LAYER, vocab_size=151_936), InterpretedGpu()
    capacity = Capacity(max_batch, chunk_tokens=768)
    backend = CudaBackend(spec_of(config), random_gpt(config).state_dict(), capacity, gpu)
    assert sum(each.nbytes for each in backend._ops._buffers.values()) < megabytes * 2**20


def test_the_pool_takes_its_share_of_free_memory():
    page_bytes = TINY.layers * 2 * PAGE_SIZE * TINY.key_width * 2
    assert backend_for(random_gpt(), free_bytes=50 * page_bytes).pages == 50 * KV_SHARE
