"""Tiny random checkpoints of each family give transformers' logits, however they are stored."""

from contextlib import closing

import pytest
import torch
from torch.nn.functional import kl_div

from inkstream import GPT
from inkstream.backends.choice import create_backend
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.errors import CheckpointError
from tests.support.backends import TOLERANCES, assert_close, logits_of, random_ids
from tests.support.checkpoints import REMOVED, edit_json, edit_weights, save_random
from tests.support.families import FAMILIES as TINY_FAMILIES
from tests.support.families import FULL, SLIDING, YARN, tiny_family

IDS = random_ids(96)
LLAMA3_SCALING = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_SCALING}
MODELS = {
    "gpt2": {},
    "gpt2-unscaled": {"scale_attn_weights": False},
    "gpt2-scaled-by-layer": {"scale_attn_by_inverse_layer_idx": True},
    "gpt2-upcast": {"reorder_and_upcast_attn": True, "attn_implementation": "eager"},
    "gpt2-n_inner": {"n_inner": 50},
    "gpt2-epsilon": {"layer_norm_epsilon": 0.1},
    "gpt2-untied": {"tie_word_embeddings": False},
    "gpt2-float16": {"dtype": torch.float16},
    "gpt2-sharded": {"max_shard_size": "40KB"},
    **{
        f"gpt2-{name}": {"activation_function": name}
        for name in ("gelu", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")
    },
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True, "num_key_value_heads": 4, "rms_norm_eps": 0.01},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "llama-3": {"rope_parameters": LLAMA3_ROPE, "head_dim": 16},
    "llama-bfloat16-sharded": {"dtype": torch.bfloat16, "max_shard_size": "6KB"},
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3": {"head_dim": 24},
    "qwen3-biased": {"attention_bias": True, "tie_word_embeddings": True},
    "mistral-unwindowed": {"sliding_window": None},
    "phi3": {},
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 21}
ONLY_SPECS = {
    **TINY_FAMILIES,
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 99.0, "factor": 3.0}},
    "qwen2-windows": {**WINDOWS, "max_window_layers": 1},
    "qwen3-yarn": {"head_dim": 32, "rope_parameters": YARN},
    "qwen3-tuned-yarn": {
        "head_dim": 32,
        "rope_parameters": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 1.5},
    },
    "ministral": {"head_dim": 8, "sliding_window": 21, "layer_types": [FULL, SLIDING]},
    "mistral": {"sliding_window": 21, "head_dim": 16},
}
"""Models that `GPT` cannot express."""


def assert_same_logits(folder, oracle, **settings):
    checkpoint, expected = read_checkpoint(folder), oracle(torch.tensor([IDS])).logits[0]
    if checkpoint.gpt_config:
        module = GPT(checkpoint.config).requires_grad_(False)
        module.load_state_dict(checkpoint.weights)
        assert_close(module(torch.tensor([IDS]))[0], expected, 32)
    settings = settings or {"device": "cpu", "precision": 32}
    with closing(create_backend(checkpoint.spec, checkpoint.weights, **settings)) as backend:
        assert_close(logits_of(backend, IDS, lengths=(50, 1)), expected, backend.precision)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name, any_backend):
    oracle = save_random(tmp_path, name.partition("-")[0], **MODELS[name])
    assert (tmp_path / "model.safetensors.index.json").exists() == ("sharded" in name)
    assert read_checkpoint(tmp_path).config
    assert_same_logits(tmp_path, oracle, **any_backend)


@pytest.mark.parametrize("name", ONLY_SPECS)
def test_a_model_beyond_gpt_matches_transformers_and_says_that_it_cannot_be_trained(tmp_path, name):
    oracle = save_random(tmp_path, name.partition("-")[0], **ONLY_SPECS[name])
    assert_same_logits(tmp_path, oracle)
    with pytest.raises(CheckpointError, match=r"GPT cannot express .* cannot be trained"):
        GPT(read_checkpoint(tmp_path).config)


@pytest.mark.parametrize("kind", TINY_FAMILIES)
def test_each_back_end_matches_transformers_past_windows_and_across_pages(kind, any_backend):
    (oracle, spec, weights), ids = tiny_family(kind), random_ids(300)
    with closing(create_backend(spec, weights, **any_backend)) as backend:
        logits = logits_of(backend, ids, lengths=(1, 37, 1, 1, 128, 2, 15))
    assert_close(logits, oracle(torch.tensor([ids])).logits[0], backend.precision)


@pytest.mark.parametrize("precision", [16, 8])
@pytest.mark.parametrize("kind", TINY_FAMILIES)
def test_each_family_is_within_the_kl_limits_with_a_published_epsilon(tmp_path, kind, precision):
    oracle = save_random(tmp_path, kind, **TINY_FAMILIES[kind] | {"rms_norm_eps": 1e-6})
    read = read_checkpoint(tmp_path)
    with closing(create_backend(read.spec, read.weights, device="cpu", precision=precision)) as cpu:
        ours, theirs = logits_of(cpu, IDS), oracle(torch.tensor([IDS])).logits[0]
    kl = kl_div(
        ours.log_softmax(-1), theirs.log_softmax(-1), log_target=True, reduction="batchmean"
    )
    assert kl <= TOLERANCES[precision].mean_kl


def as_on_the_hub(tensors):
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 96, 96).tril() for layer in range(3)}
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    return bare | masks | {"h.0.attn.masked_bias": torch.tensor(-1e4)}


def with_both_names(tensors):
    return tensors | {"lm_head.weight": tensors["transformer.wte.weight"]}


def with_only_the_head(tensors):
    return {name.replace("transformer.wte", "lm_head"): each for name, each in tensors.items()}


def with_a_value_head(tensors):
    return tensors | {"v_head.summary.weight": torch.ones(1, 32)}


@pytest.mark.parametrize(
    "layout", [as_on_the_hub, with_both_names, with_only_the_head, with_a_value_head]
)
def test_other_layouts_of_a_tied_gpt2(tmp_path, layout):
    oracle = save_random(tmp_path)
    edit_weights(tmp_path, layout)
    assert read_checkpoint(tmp_path).config.tied_head
    assert_same_logits(tmp_path, oracle)


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path):
    oracle = save_random(tmp_path, tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_same_logits(tmp_path, oracle)


@pytest.mark.parametrize(
    "scaling",
    [None, {"rope_type": "llama3", **LLAMA3_SCALING}, {"type": "llama3", **LLAMA3_SCALING}],
    ids=["plain", "rope_type", "type"],
)
def test_the_older_spelling_of_rotary_settings(tmp_path, scaling):
    rope = LLAMA3_ROPE if scaling else {"rope_type": "default", "rope_theta": 500.0}
    oracle = save_random(tmp_path, "llama", rope_parameters=rope)
    older = {"rope_parameters": REMOVED, "rope_theta": 500, "rope_scaling": scaling}
    edit_json(tmp_path / "config.json", **older)
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    edit_weights(tmp_path, lambda tensors: tensors | frequencies)
    assert_same_logits(tmp_path, oracle)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "qwen3"])
def test_keys_left_out_mean_what_they_mean_to_transformers(tmp_path, kind):
    oracle = save_random(tmp_path, kind)
    defaults = type(oracle.config)().to_dict()
    stored = oracle.config.to_dict()
    same = [key for key in defaults if defaults[key] == stored.get(key) and key != "model_type"]
    edit_json(tmp_path / "config.json", **dict.fromkeys(same, REMOVED))
    assert_same_logits(tmp_path, oracle)
