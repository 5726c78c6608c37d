"""LoRA adapters give the logits that they gave in peft, as they were trained."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from inkstream import GPT, load
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.errors import CheckpointError
from tests.support.checkpoints import edit_json, save_random
from tests.support.models import VOCABULARY, byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")  # its advice on tied heads

TIED = {"tie_word_embeddings": True}
ADAPTERS = {
    "llama": ({}, {}),
    "llama-bfloat16": ({"dtype": torch.bfloat16}, {"target_modules": "all-linear"}),
    "gpt2": ({}, {"target_modules": ["c_attn", "c_proj", "lm_head"], "bias": "all"}),
    "qwen2-rslora": ({}, {"use_rslora": True, "lora_bias": True}),
    "qwen3-patterns": (
        {},
        {
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {r"^model\.layers\.1\..*\.v_proj": 3, "v_proj": 30},
        },
    ),
    "llama-saved-modules": (TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "llama-embedding": (TIED, {"target_modules": ["embed_tokens", "up_proj"]}),
    "llama-tied-embedding": (
        TIED,
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "llama-tied-saved": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "llama-tokens": (TIED, {"trainable_token_indices": [3, 256]}),
    "llama-resized": ({}, {}),
    "llama-resized-tied": (TIED, {}),
    "llama-resized-saved": (TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "llama-resized-tokens": (TIED, {"trainable_token_indices": {"embed_tokens": [257, 258]}}),
}


def save_adapter(folder, name="llama"):
    """Save a base and a trained adapter under `folder`, and return peft's model."""
    base_settings, settings = ADAPTERS[name]
    base = save_random(folder / "base", name.partition("-")[0], **base_settings)
    base.name_or_path = base.config.name_or_path = str(folder / "base")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        if "resized" in name:
            base.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **settings)
        model = peft.get_peft_model(base, config).eval()
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
    model.save_pretrained(folder / "adapter")
    return model


def assert_same_logits(folder, oracle):
    checkpoint = read_checkpoint(folder)
    model = GPT(checkpoint.config)
    model.load_state_dict(checkpoint.weights)
    ids = torch.arange(oracle.config.vocab_size)[None].flip(1)[:, :64]
    torch.testing.assert_close(model(ids), oracle(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ADAPTERS)
def test_logits_match_peft(tmp_path, name):
    assert_same_logits(tmp_path / "adapter", save_adapter(tmp_path, name))


def test_an_adapter_beside_its_base_is_applied(tmp_path):
    oracle = save_adapter(tmp_path)
    shutil.move(tmp_path / "base", both := tmp_path / "both")
    shutil.copytree(tmp_path / "adapter", both, dirs_exist_ok=True)
    assert_same_logits(both, oracle)


def test_added_tokens_and_the_template_come_from_the_adapter(tmp_path):
    save_adapter(tmp_path, "llama-resized-tied")
    (tmp_path / "base/chat_template.jinja").write_text("the base's")
    folder, raw = tmp_path / "adapter", byte_tokenizer()
    raw.add_special_tokens(["<turn>", "<end>"])
    raw.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>", "chat_template": "new"}')
    with load(folder) as model:
        assert model.tokenizer.chat_template == "new"
        answer = model.generate("<turn>", logit_bias={VOCABULARY + 1: 100})
    assert (answer.usage.prompt_tokens, answer.text) == (1, "")
    assert answer.finish_reason != "length"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"lora_alpha": "8"}, "lora_alpha must be"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path .* names none"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path .*/no/such/base"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(tmp_path, change, named):
    save_adapter(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", **change)
    with pytest.raises(CheckpointError, match=named):
        read_checkpoint(tmp_path / "adapter")


@pytest.mark.parametrize("other", [{"hidden_size": 64}, {"num_hidden_layers": 1}])
def test_an_adapter_for_another_base_is_refused(tmp_path, other):
    save_adapter(tmp_path)
    save_random(tmp_path / "base", "llama", **other)
    with pytest.raises(CheckpointError, match="does not fit its base"):
        dict(read_checkpoint(tmp_path / "adapter").weights)


def test_half_of_a_pair_is_refused(tmp_path):
    save_adapter(tmp_path)
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({key: each.clone() for key, each in load_file(path).items() if "_B" not in key}, path)
    with pytest.raises(CheckpointError, match=r"lacks 'lora_B\.weight'"):
        read_checkpoint(tmp_path / "adapter")
