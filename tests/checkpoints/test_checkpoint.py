"""What a model folder says about its tokens, and how a folder that cannot be used is refused."""

import os

import pytest
import torch

from inkstream import load
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.errors import CheckpointError, RequestError
from tests.support.checkpoints import REMOVED, edit_json, edit_weights, save_random
from tests.support.models import VOCABULARY, byte_tokenizer

NORM = "transformer.h.0.ln_1.weight"


def refusal(folder):
    with pytest.raises(CheckpointError) as raised:
        load(folder, precision=32).close()
    assert "\n" not in str(raised.value)
    return str(raised.value).replace(str(folder), "FOLDER")


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("gpt2", {"model_type": "t5"}, "'t5' is not supported"),
        ("gpt2", {"model_type": REMOVED}, "architecture"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"activation_function": "mish"}, "mish"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt2", {"quantization": {"bits": 4}}, "weights are quantised"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("gpt2", {"n_head": 5}, "must divide by heads"),
        ("gpt2", {"n_layer": "3"}, "config.json"),
        ("gpt2", {"layer_norm_epsilon": None}, "layer_norm_epsilon"),
        ("gpt2", {"n_layer": 4}, "lacks tensor h.3."),
        ("gpt2", {"n_layer": 2}, "unexpected tensor h.2."),
        ("gpt2", {"n_positions": 128}, "wpe.weight as [96, 32], not [128, 32]"),
        ("gpt2", {"tie_word_embeddings": False}, "lacks tensor lm_head.weight"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ("llama", {"rope_scaling": {"type": "ntk", "factor": 2}}, "ntk"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "lacks 'factor'"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"hidden_size": REMOVED}, "lacks 'hidden_size'"),
        ("llama", {"num_key_value_heads": 4}, "q_proj.weight"),
        (
            "qwen2",
            {
                "use_sliding_window": True,
                "sliding_window": "8",
                "layer_types": ["sliding_attention"] * 2,
            },
            "sliding_window",
        ),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("mistral", {"n_routed_experts": 8}, "n_routed_experts"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, kind, changes, named):
    small = {"vocab_size_per_layer_input": 257} if kind == "gemma4_text" else {}
    save_random(tmp_path, kind, **small)
    edit_json(tmp_path / "config.json", **changes)
    assert named in refusal(tmp_path)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut-short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "binary": lambda path: path.write_bytes(bytes(range(255, 0, -1))),
    "a-list": lambda path: path.write_text("[]"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors", "model-00002-*", "*.index.json"]
)
def test_a_damaged_file_is_named(tmp_path, name, damage):
    save_random(tmp_path, max_shard_size="40KB" if "*" in name else "1GB")
    (path,) = tmp_path.glob(name)
    DAMAGE[damage](path)
    assert path.name.removesuffix(".index.json") in refusal(tmp_path)


@pytest.mark.parametrize(
    ("tensor", "named"),
    [
        (torch.ones(32, dtype=torch.int8), "int8"),
        (torch.ones(32).to(torch.float8_e4m3fn), "float8"),
        (torch.ones(32, 1, 1), "ln_1.weight as [32, 1, 1]"),
        (torch.tensor(1.0), "ln_1.weight as []"),
    ],
)
def test_a_tensor_of_the_wrong_kind_is_named(tmp_path, tensor, named):
    save_random(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors | {NORM: tensor})
    assert named in refusal(tmp_path)


def test_a_pickle_is_never_opened(tmp_path):
    torch.save(save_random(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert "Save the model as safetensors" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "end_tokens"),
    [
        (7, REMOVED, {7}),
        ([7, 9], REMOVED, {7, 9}),
        (None, None, set()),
        (REMOVED, [0, 9], {0, 9}),
        (7, 9, {7, 9}),
        (50256, [9, -1], {9}),
    ],
)
def test_end_tokens(tmp_path, in_config, in_generation_config, end_tokens):
    save_random(tmp_path)
    edit_json(tmp_path / "config.json", eos_token_id=in_config)
    edit_json(tmp_path / "generation_config.json", eos_token_id=in_generation_config)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": null}')
    assert set(read_checkpoint(tmp_path).tokenizer.end_tokens) == end_tokens


@pytest.mark.parametrize("token", ["2", {"id": 2}, [2.5]])
def test_an_end_token_that_is_no_id_is_refused(tmp_path, token):
    save_random(tmp_path)
    edit_json(tmp_path / "config.json", eos_token_id=token)
    assert "eos_token_id must be a token id" in refusal(tmp_path)


def test_a_malformed_list_of_chat_templates_is_named(tmp_path):
    save_random(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": [{}]}')
    assert "tokenizer_config.json cannot be read" in refusal(tmp_path)


def test_weights_that_are_replaced_in_mid_read_are_refused(tmp_path):
    save_random(tmp_path)
    weights = read_checkpoint(tmp_path).weights
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(CheckpointError, match="replaced while it was being read"):
        dict(weights)


def test_an_empty_prompt_is_refused_without_a_token_to_begin_on(tmp_path):
    save_random(tmp_path, bos_token_id=None)
    with load(tmp_path) as model, pytest.raises(RequestError, match="prompt is empty"):
        model.generate("")


def test_rows_beyond_the_tokenizer_are_never_drawn_or_offered(tmp_path, any_backend):
    save_random(tmp_path, vocab_size=4 * VOCABULARY)
    with load(tmp_path, **any_backend) as model:
        tokens = model.generate("a", temperature=9, logprobs=20, seed=0, ignore_eos=True).tokens
    assert max(each.id for token in tokens for each in [token, *token.top_logprobs]) < VOCABULARY


def test_saved_truncation_and_padding_are_turned_off(tmp_path):
    save_random(tmp_path)
    used = byte_tokenizer()
    used.enable_truncation(4)
    used.enable_padding(length=4)
    used.save(str(tmp_path / "tokenizer.json"))
    encode = read_checkpoint(tmp_path).tokenizer.encode
    assert (len(encode("ab")), len(encode("abcdefgh"))) == (2, 8)


@pytest.mark.parametrize(
    ("files", "template"),
    [
        ({}, None),
        ({"tokenizer_config.json": '\ufeff{"chat_template": "old"}'}, "old"),
        ({"tokenizer_config.json": '{"chat_template": "old"}', "chat_template.jinja": "né"}, "né"),
        (
            {"tokenizer_config.json": '{"chat_template": [{"name": "default", "template": "x"}]}'},
            "x",
        ),
    ],
)
def test_where_the_chat_template_is_found(tmp_path, files, template):
    save_random(tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_checkpoint(tmp_path).tokenizer.chat_template == template


@pytest.mark.parametrize(
    ("stated", "defaults"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"top_k": None, "min_p": 0.1, "max_new_tokens": 9}, {"min_p": 0.1}),
        (
            {"do_sample": False, "temperature": 0.7, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
        ),
    ],
)
def test_sampling_defaults_are_what_the_file_states(tmp_path, stated, defaults):
    save_random(tmp_path)
    edit_json(tmp_path / "generation_config.json", **stated)
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint.sampling_defaults == defaults
    assert not checkpoint.slides


def test_a_sampling_default_out_of_range_is_left_out_with_a_warning(tmp_path, caplog):
    save_random(tmp_path)
    edit_json(tmp_path / "generation_config.json", top_p=7, top_k=20)
    assert read_checkpoint(tmp_path).sampling_defaults == {"top_k": 20}
    assert f"top_p 7 in {tmp_path / 'generation_config.json'}" in caplog.text


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (["model-Q4_K_M.gguf"], "GGUF is not read"),
        (["checkpoint-500/config.json", "checkpoint-1000/config.json"], "FOLDER/checkpoint-1000"),
        (["checkpoint-9/adapter_config.json"], "such as FOLDER/checkpoint-9"),
        ([], "has no config.json"),
    ],
)
def test_a_folder_that_is_no_model_is_told_what_it_is(tmp_path, files, advice):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert advice in refusal(tmp_path)


def test_a_gguf_file_and_an_lfs_pointer_are_told_what_they_are(tmp_path):
    save_random(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(tmp_path)
    (tmp_path / "model.gguf").touch()
    assert "GGUF is not read" in refusal(tmp_path / "model.gguf")
