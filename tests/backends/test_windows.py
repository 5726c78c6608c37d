"""Sliding-window attention, against transformers' Qwen3."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from inkstream.backends.choice import create_backend
from inkstream.backends.cost import StepCost
from inkstream.backends.interface import Span, Step
from inkstream.sampling.draw import Draw
from inkstream.spec import spec_of
from tests.support.backends import assert_close, logits_of, random_ids
from tests.support.models import VARIANTS, VOCABULARY, random_gpt, with_windows

CONFIG = replace(VARIANTS["qwen3"], heads=6)
WEIGHTS = random_gpt(CONFIG).state_dict()
IDS = random_ids(300)


def oracle(window):
    """The same weights, with a window in the first layer only."""
    config = Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=CONFIG.dimension,
        intermediate_size=CONFIG.mlp_width,
        num_hidden_layers=2,
        num_attention_heads=CONFIG.heads,
        num_key_value_heads=CONFIG.key_heads,
        head_dim=CONFIG.head_size,
        rms_norm_eps=CONFIG.norm_epsilon,
        use_sliding_window=True,
        sliding_window=window,
        layer_types=["sliding_attention", "full_attention"],
    )
    model = Qwen3ForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight[:] = WEIGHTS["token_embedding.weight"]
    model.model.norm.weight[:] = WEIGHTS["ln_final.weight"]
    model.lm_head.weight[:] = WEIGHTS["head.weight"]
    for index, layer in enumerate(model.model.layers):
        attn, mlp = layer.self_attn, layer.mlp
        for name, parts in {
            "ln1": [layer.input_layernorm],
            "attn.qkv": [attn.q_proj, attn.k_proj, attn.v_proj],
            "attn.q_norm": [attn.q_norm],
            "attn.k_norm": [attn.k_norm],
            "attn.proj": [attn.o_proj],
            "ln2": [layer.post_attention_layernorm],
            "mlp.fc1": [mlp.gate_proj, mlp.up_proj],
            "mlp.fc2": [mlp.down_proj],
        }.items():
            pieces = WEIGHTS[f"blocks.{index}.{name}.weight"].split([len(p.weight) for p in parts])
            for part, piece in zip(parts, pieces, strict=True):
                part.weight[:] = piece
    return model


def backend_with(*windows, weights=WEIGHTS, **settings):
    return closing(create_backend(with_windows(spec_of(CONFIG), *windows), weights, **settings))


@pytest.mark.parametrize("window", [1, 5, 64, 100])
def test_logits_match_transformers_past_the_window(window, any_backend):
    with backend_with(window, None, **any_backend) as backend:
        logits = logits_of(backend, IDS, lengths=(1, 37, 1, 1, 128, 2, 15))
    assert_close(logits, oracle(window)(torch.tensor([IDS])).logits[0], backend.precision)


def test_the_bits_do_not_depend_on_how_the_rows_are_cut(tuned_backend):
    with backend_with(7, 70, **tuned_backend) as backend:
        cuts = [logits_of(backend, IDS, lengths) for lengths in ([1], [128], [3, 29])]
    assert all(torch.equal(cuts[0], other) for other in cuts[1:])


def test_a_window_that_hides_nothing_changes_no_bit(tuned_backend):
    with backend_with(300, 300, **tuned_backend) as windowed:
        logits = logits_of(windowed, IDS)
    with backend_with(None, None, **tuned_backend) as plain:
        assert torch.equal(logits, logits_of(plain, IDS))


def test_what_lies_before_the_window_is_never_used(any_backend):
    weights = WEIGHTS | {"token_embedding.weight": WEIGHTS["token_embedding.weight"].clone()}
    weights["token_embedding.weight"][-1] = torch.nan
    with backend_with(20, 20, weights=weights, **any_backend) as backend:
        pages, draws = list(range(8)), [Draw(VOCABULARY)]
        backend.launch(Step([Span(IDS[:115], 0, pages)], [], []))()
        backend.launch(Step([Span(IDS[115:116], 115, pages)], [0], draws))()
        expected = backend.logits().clone()
        backend.launch(Step([Span([VOCABULARY - 1] * 96, 0, pages)], [], []))()
        backend.launch(Step([Span(IDS[115:116], 115, pages)], [0], draws))()
        assert torch.equal(backend.logits(), expected)


@pytest.mark.parametrize("fields", [{"window": 0}, {"window": -1}, {"head_size": 32}], ids=str)
def test_a_layer_that_would_send_kernels_out_of_bounds_is_refused(fields):
    with pytest.raises(ValueError, match=str(*fields.values())):
        replace(spec_of(CONFIG).layers[0].mixer, **fields)


def test_a_layers_cost_stops_growing_at_its_window():
    full, half, both = (
        StepCost.of(with_windows(spec_of(CONFIG), *windows), 1)
        for windows in [(None, None), (50, None), (50, 50)]
    )
    assert both.of_span(400, 3, 1) == half.of_span(50, 3, 1) == full.of_span(50, 3, 1)
    assert both.of_span(400, 3, 1) < half.of_span(400, 3, 1) < full.of_span(400, 3, 1)
    assert half.rows_within(half.of_span(400, 3, 3), 400, drawn=True) == 3
