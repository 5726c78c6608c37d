import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import torch
from safetensors.torch import load_file

from inkstream import GPT
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.checkpoints.native import write_checkpoint
from inkstream.errors import CheckpointError
from inkstream.text.characters import character_tokenizer
from inkstream.training.run import open_run
from tests.support.checkpoints import edit_json, save_random
from tests.support.models import VARIANTS, byte_tokenizer, random_gpt

VERSION_1 = Path(__file__).with_name("native_version_1")
"""Never write these files anew: they stand for the checkpoints that users have."""


def read_gpt(folder):
    checkpoint = read_checkpoint(folder)
    model = GPT(checkpoint.config).eval()
    model.load_state_dict(checkpoint.weights)
    return model, checkpoint.tokenizer


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1 / "model", tmp_path / "model")


def test_a_version_1_checkpoint_gives_the_same_logits():
    model, tokenizer = read_gpt(VERSION_1 / "model")
    expected = load_file(VERSION_1 / "expected.safetensors")
    ids = torch.tensor([tokenizer.encode("a bee, 猫")])
    assert torch.equal(ids, expected["ids"])
    torch.testing.assert_close(model(ids), expected["logits"], atol=1e-5, rtol=0)


def test_a_version_1_run_can_be_resumed(copy):
    with open_run(VERSION_1 / "text.txt", copy, resume=True, steps=44, device="cpu") as run:
        assert run.trainer.validation_loss() == pytest.approx(run.best.validation_loss, abs=1e-5)
        assert [report.step for report in run.steps()] == [41, 42, 43, 44]


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_any_model_comes_back_as_it_was_saved(tmp_path, config):
    saved = random_gpt(config)
    write_checkpoint(tmp_path / "new", saved, byte_tokenizer())
    model, tokenizer = read_gpt(tmp_path / "new")
    assert model.config == config
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert tokenizer.encode("naïve") == byte_tokenizer().encode("naïve").ids


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format_version 2 is not supported.*Upgrade"),
        ({"format_version": None}, "format_version None is not supported"),
        ({"sliding_window": 4}, r"config.json cannot be read \(sliding_window: Unexpected"),
        ({"tanh_gelu": "false"}, "tanh_gelu: Input should be a valid boolean"),
        ({"heads": 3}, "must divide by heads 3"),
        ({"layers": 2}, "lacks tensor blocks.1"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(copy, change, message):
    path = copy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(copy)


def test_only_a_character_model_slides(tmp_path):
    write_checkpoint(tmp_path, random_gpt(next(iter(VARIANTS.values()))), byte_tokenizer())
    assert not read_checkpoint(tmp_path).slides
    assert read_checkpoint(VERSION_1 / "model").slides


@pytest.fixture
def published(tmp_path):
    folder = tmp_path / "published"
    save_random(folder, "llama")
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9], temperature=0.6)
    templates = [{"name": name, "template": name} for name in ("default", "tool_use")]
    settings = {"chat_template": templates, "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def conventions(folder):
    checkpoint = read_checkpoint(folder)
    names = ("begin_token", "end_tokens", "chat_template", "tool_template", "named_tokens")
    return [checkpoint.sampling_defaults, *(getattr(checkpoint.tokenizer, name) for name in names)]


@pytest.mark.parametrize("route", ["whole", "raw", "from-file"])
def test_a_published_model_keeps_its_end_tokens_and_templates(tmp_path, published, route):
    checkpoint = read_checkpoint(published)
    config, tokenizer = replace(checkpoint.config, dropout=0.1), checkpoint.tokenizer
    if route == "raw":
        tokenizer = tokenizer.raw
    elif route == "from-file":
        config = checkpoint.config
        tokenizer = tokenizers.Tokenizer.from_file(str(published / "tokenizer.json"))
    del checkpoint
    write_checkpoint(str(tmp_path / "tuned"), GPT(config), tokenizer)
    assert conventions(tmp_path / "tuned") == conventions(published)
    assert conventions(published)[2:5] == [(7, 9, 256), "default", "tool_use"]


def test_files_beside_a_model_stay_until_its_vocabulary_changes(published):
    before, config = conventions(published), read_checkpoint(published).config
    write_checkpoint(published, GPT(replace(config)), byte_tokenizer())
    assert conventions(published)[3:] == before[3:]
    write_checkpoint(published, GPT(config), character_tokenizer("abcdefghijklmnop"))
    assert conventions(published) == [{}, None, (), None, None, {}]


def test_saving_again_replaces_what_it_wrote_and_keeps_what_a_user_wrote(tmp_path, published):
    def save(source):
        checkpoint = read_checkpoint(source)
        write_checkpoint(tmp_path / "tuned", GPT(checkpoint.config), checkpoint.tokenizer.raw)
        return conventions(tmp_path / "tuned")

    save_random(plain := tmp_path / "plain", "llama")
    assert [save(published), save(plain)] == [conventions(published), conventions(plain)]
    (tmp_path / "tuned/tokenizer_config.json").write_text('{"chat_template": "my own"}')
    assert save(published)[3] == "my own"
