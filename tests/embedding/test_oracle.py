"""Models' own files, read as sentence-transformers reads them, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import pre_tokenizers

from inkstream import load
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.checkpoints.tokenizer import read_tokenizer
from inkstream.errors import CheckpointError
from tests.support.checkpoints import REMOVED, edit_json
from tests.support.embedding import POOLING, save_embedder

ODD_TEXTS = [
    "",
    " \n\t",
    "The cat sat on the mat.",
    "  Leading and trailing space, CRLF\r\n",
    "Ça coûte 5 €, Straße, İstanbul, ΟΔΟΣ",
    "今天天气很好。東京は晴れです。안녕하세요",
    "Привет, мир! مرحبا بالعالم שלום नमस्ते สวัสดี",
    "👩‍👩‍👧 \x00\x7f\ufeff\u200b e\u0301",
    "[CLS] [SEP] [MASK] [PAD] <|endoftext|>",
    "x" * 150,
    "def f(x):\n    return {'a': x ** 2}  # 1,000,000.5",
]
TOO_LONG = ["Many Words, and then more. " * 2000, " " * 20_000 + "late start " * 400, "字" * 9000]
PROMPTS = "config_sentence_transformers.json"
SENTENCE = "sentence_bert_config.json"
POOLED = "1_Pooling/config.json"


def assert_agrees(name, texts, least_cosine=0.9999, **options):
    expected = SentenceTransformer(str(name), device="cpu").encode(texts, batch_size=1, **options)
    with load(name) as model:
        vectors = model.embed(texts, truncate=True, **options)
    lengths, expected_lengths = (np.linalg.norm(each, axis=1) for each in (vectors, expected))
    assert ((vectors * expected).sum(axis=1) / lengths / expected_lengths).min() >= least_cosine
    return lengths, expected_lengths


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in POOLING}
    for kind, folder in folders.items():
        save_embedder(folder, kind)
    return folders


@pytest.fixture
def edited(saved, tmp_path):
    def edit(kind, changes):
        shutil.copytree(saved[kind], tmp_path, dirs_exist_ok=True)
        for name, change in changes.items():
            if not (path := tmp_path / name).exists():
                path.write_text("{}")
            if change is REMOVED:
                path.unlink()
            elif isinstance(change, dict):
                edit_json(path, **change)
            else:
                path.write_text(json.dumps(change(json.loads(path.read_text()))))
        return tmp_path

    return edit


def test_the_real_minilm_agrees():
    lengths, _ = assert_agrees("sentence-transformers/all-MiniLM-L6-v2", ODD_TEXTS + TOO_LONG)
    np.testing.assert_allclose(lengths, 1, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in POOLING),
        ("bert", {"modules.json": lambda modules: modules[:2]}),
        (
            "bert",
            {
                "modules.json": lambda modules: modules[:2],
                POOLED: {"pooling_mode": ["weightedmean", "max", "mean_sqrt_len_tokens", "cls"]},
            },
        ),
        (
            "bert",
            {
                POOLED: {
                    "pooling_mode": REMOVED,
                    "pooling_mode_lasttoken": True,
                    "pooling_mode_max_tokens": True,
                }
            },
        ),
        ("bert", {SENTENCE: {"do_lower_case": True, "max_seq_length": 20}}),
        ("bert", {SENTENCE: {"max_seq_length": REMOVED}}),
        ("bert", {SENTENCE: REMOVED, "tokenizer_config.json": {"model_max_length": 50}}),
        ("qwen3", {PROMPTS: {"prompts": {"a": "Find: "}, "default_prompt_name": "a"}}),
    ],
)
def test_a_models_files_are_followed(edited, kind, changes):
    lengths = assert_agrees(edited(kind, changes), ODD_TEXTS + TOO_LONG[:1])
    np.testing.assert_allclose(*lengths, rtol=1e-3)


def test_a_named_prompt_and_the_models_own_dimensions(edited):
    folder = edited("qwen3", {PROMPTS: {"prompts": {"query": "Query: "}, "truncate_dim": 16}})
    assert_agrees(folder, ODD_TEXTS, prompt_name="query")


def test_what_sentence_transformers_saves_today(saved, tmp_path):
    SentenceTransformer(str(saved["bert"]), device="cpu").save(
        str(tmp_path), create_model_card=False
    )
    assert_agrees(tmp_path, ODD_TEXTS + TOO_LONG[:1])


def _with_module(kind):
    return {"modules.json": lambda modules: [*modules[:2], {"type": kind, "path": "2_Own"}]}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("bert", _with_module("sentence_transformers.models.Dense"), "models.Dense"),
        ("bert", _with_module("their_code.Normalize"), "their_code.Normalize"),
        ("bert", {"modules.json": lambda modules: modules[:1]}, "has no Pooling"),
        ("bert", {"modules.json": lambda modules: 5}, "modules.json cannot be read"),
        ("bert", {"modules.json": REMOVED}, "has no modules.json"),
        ("bert", {PROMPTS: {"model_type": "CrossEncoder"}}, "is a CrossEncoder"),
        ("bert", {"config.json": {"model_type": "mpnet"}}, "architecture 'mpnet'"),
        ("bert", {"config.json": {"position_embedding_type": "relative_key"}}, "relative_key"),
        ("bert", {"config.json": {"is_decoder": True}}, "is_decoder"),
        ("bert", {POOLED: REMOVED}, "1_Pooling/config.json is missing"),
        ("bert", {POOLED: {"pooling_mode": "median"}}, "pooling mode 'median'"),
        ("qwen3", {POOLED: {"pooling_mode": "mean"}}, "pooling mode 'mean'"),
        ("bert", {SENTENCE: {"max_seq_length": 0}}, "max_seq_length must be"),
        ("qwen3", {SENTENCE: {"modality_config": {"message": {}}}}, "modality 'message'"),
        (
            "bert",
            {POOLED: {"include_prompt": False}, PROMPTS: {"prompts": {"query": "Q: "}}},
            "include_prompt",
        ),
    ],
)
def test_what_would_change_a_vector_is_refused_by_name(edited, kind, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(edited(kind, changes))


def _wordpiece():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Cafe", "cafe", "café", "Café", "##s"]
    return transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)})


def _unigram():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁Café", "s", "<mask>"]
    tokenizer = transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()  # as in older files
    return tokenizer


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (_wordpiece, {}),
        (_wordpiece, {"do_lower_case": False}),
        (_wordpiece, {"strip_accents": False}),
        (_unigram, {}),
    ],
)
def test_a_tokenizers_class_overrides_its_file_as_in_transformers(edited, make, settings):
    make().save_pretrained(folder := edited("bert", {}))
    edit_json(folder / "tokenizer_config.json", **settings)
    text, oracle = " Cafés  Café\n", transformers.AutoTokenizer.from_pretrained(folder)
    assert read_tokenizer(folder).encode(text) == oracle(text)["input_ids"]
