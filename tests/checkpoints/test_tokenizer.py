"""Tokenizers, however their files are laid out, against transformers' `AutoTokenizer`."""

import json
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from inkstream import load
from inkstream.checkpoints.hub import locate
from inkstream.checkpoints.tokenizer import read_tokenizer
from inkstream.errors import CheckpointError
from tests.support.chat import SPACE, chat_tokenizer
from tests.support.checkpoints import edit_json
from tests.support.models import byte_tokenizer

END, TURN, TOOL = "<|endoftext|>", "<|end|>", "<tool>"
TEXTS = ["It's  2024,\n\n  cafe\u0301 猫!", f" a {TURN} b{END}{TOOL} c", "a</s>b </s> c<s>"]


def write(folder, model_type, **files):
    for name, settings in {"config": {"model_type": model_type}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))


def assert_like_transformers(folder):
    tokenizer, oracle = read_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert tokenizer.named_tokens == oracle.special_tokens_map
    assert tokenizer.end_tokens == (() if oracle.eos_token is None else (oracle.eos_token_id,))
    special = {token for token, added in oracle.added_tokens_decoder.items() if added.special}
    assert tokenizer.special_tokens == special
    for text in TEXTS:
        assert (ids := tokenizer.encode(text)) == oracle.encode(text)
        assert tokenizer.decode(ids) == oracle.decode(ids)


def listed(*tokens):
    return {str(token): {"content": text, "special": text != TOOL} for token, text in tokens}


LAYOUTS = {
    "class-defaults": ("gpt2", {}),
    "qwen-defaults": ("qwen2", {}),
    "no-defaults": ("llama", {}),
    "named-class": ("llama", {"tokenizer_config": {"tokenizer_class": "GPT2TokenizerFast"}}),
    "switched-off": ("gpt2", {"tokenizer_config": {"bos_token": None, "eos_token": None}}),
    "object": (
        "llama",
        {"tokenizer_config": {"eos_token": {"__type": "AddedToken", "content": END}}},
    ),
    "in-the-vocabulary": ("gpt2", {"tokenizer_config": {"eos_token": "!", "image_token": "b"}}),
    "older-files": (
        "gpt2",
        {
            "tokenizer_config": {"eos_token": END},
            "special_tokens_map": {"eos_token": TURN},
            "added_tokens": {TOOL: 258, TURN: 257},
        },
    ),
    "newer-file-wins": (
        "gpt2",
        {
            "tokenizer_config": {
                "eos_token": TURN,
                "added_tokens_decoder": listed((258, TOOL), (256, END), (257, TURN)),
            },
            "special_tokens_map": {"eos_token": END},
        },
    ),
}


@pytest.mark.parametrize(("model_type", "files"), LAYOUTS.values(), ids=LAYOUTS)
def test_named_and_added_tokens(tmp_path, model_type, files):
    raw = byte_tokenizer()
    if model_type == "qwen2":
        raw.normalizer = tokenizers.normalizers.NFC()
    raw.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, model_type, **files)
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gpt2", {}), ("gpt2", {"add_bos_token": True, "add_prefix_space": True}), ("qwen2", {})],
)
def test_only_a_vocabulary_and_merges(tmp_path, model_type, settings):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(locate("distilbert/distilgpt2").path(name), tmp_path)
    write(tmp_path, model_type, tokenizer_config=settings, added_tokens={TOOL: 50257})
    assert_like_transformers(tmp_path)


def test_an_empty_file_of_merges_is_refused(tmp_path):
    write(tmp_path, "gpt2", vocab={"a": 0, "b": 1, "ab": 2})
    (tmp_path / "merges.txt").touch()
    with pytest.raises(CheckpointError, match=r"merges\.txt cannot be read"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "phi3", "mistral"])
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str
)
def test_the_space_that_llama_2_puts_before_a_text(tmp_path, settings, normalized, model_type):
    donor = chat_tokenizer("prepend").raw
    raw = tokenizers.Tokenizer(donor.model)
    raw.normalizer, raw.decoder = donor.normalizer, donor.decoder
    texts = ("<unk>", "<s>", "</s>")
    raw.add_special_tokens([tokenizers.AddedToken(text, normalized=normalized) for text in texts])
    raw.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, model_type, tokenizer_config={"tokenizer_class": "LlamaTokenizer"} | settings)
    assert_like_transformers(tmp_path)


def test_gemmas_added_runs_of_spaces_are_spaces(tmp_path):
    raw = tokenizers.Tokenizer(chat_tokenizer("prepend").raw.model)
    raw.decoder = chat_tokenizer("prepend").raw.decoder
    raw.add_tokens([SPACE * 4])
    raw.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "gemma3_text")
    assert read_tokenizer(tmp_path).token_bytes(raw.token_to_id(SPACE * 4)) == b"    "


@pytest.mark.parametrize("as_files", [False, True])
def test_a_template_for_tools_is_kept_apart(tmp_path, as_files):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "gpt2")
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    oracle.chat_template = {"default": "plain", "tool_use": "with tools", "rag": "with documents"}
    oracle.save_pretrained(tmp_path, save_jinja_files=as_files)
    tokenizer = read_tokenizer(tmp_path)
    assert (tokenizer.chat_template, tokenizer.tool_template) == ("plain", "with tools")


def test_a_fine_tune_stops_on_an_end_token_that_only_its_tokenizer_names(tmp_path):
    published = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    (tmp_path / "model.safetensors").symlink_to(published.path("model.safetensors"))
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        shutil.copy(published.path(f"{name}.json"), tmp_path)
    for name in ("config.json", "generation_config.json"):
        edit_json(tmp_path / name, eos_token_id=0)
    prompt = "<|im_start|>user\nName the capital of Italy.<|im_end|>\n<|im_start|>assistant\n"
    with load(tmp_path, precision=32) as model:
        answer = model.generate(prompt, temperature=0, max_new_tokens=16)
    assert answer.text == "The capital of Italy is Rome."
