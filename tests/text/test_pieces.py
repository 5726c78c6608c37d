"""A text in pieces has the ids that `tokenizers` gives it as a whole."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer

from inkstream.text import pieces

PARTS = ["the", " the", "a", "'s", "1", "23", " ", "\n", "!", "e\u0301", "中", "<mark>", "<s>"]
WORDS = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "prefix space": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "digits in threes": pre_tokenizers.Split(Regex(WORDS), "isolated"),
    "single digits": pre_tokenizers.Digits(individual_digits=True),
    "metaspace": pre_tokenizers.Metaspace(prepend_scheme="first"),
    "none": None,
}


def mixed_text(seed):
    """Some runs are longer than what is examined around a cut."""
    rng = random.Random(seed)
    return "".join(rng.choice(PARTS) * rng.choices([1, 2, 400], [99, 9, 1])[0] for _ in range(3000))


def trained(splitter):
    raw = Tokenizer(BPE())
    raw.normalizer, raw.pre_tokenizer = normalizers.NFC(), splitter
    trainer = BpeTrainer(vocab_size=200, special_tokens=["<s>", "</s>"], show_progress=False)
    raw.train_from_iterator([mixed_text(0)[:5000]], trainer)
    raw.add_tokens([AddedToken("<mark>", lstrip=True, rstrip=True)])
    raw.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return raw


@pytest.mark.parametrize("name", SPLITTERS)
def test_cuts_change_no_id(name, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 301)
    raw = trained(SPLITTERS[name])
    for seed in range(4):
        text, wrapped = mixed_text(seed), bool(seed % 2)
        whole = raw.encode(text, add_special_tokens=wrapped).ids
        assert pieces.encode_in_pieces(raw, text, wrapped) == whole


@pytest.mark.parametrize(("name", "unit"), [("bytes", "a1"), ("single digits", "1")])
def test_a_text_of_many_words_is_never_in_hand_at_once(name, unit, monkeypatch):
    encode, lengths = pieces._encode, []
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 1000)
    monkeypatch.setattr(
        pieces, "_encode", lambda raw, text: lengths.append(len(text)) or encode(raw, text)
    )
    pieces.encode_in_pieces(trained(SPLITTERS[name]), unit * 10_000, True)
    assert max(lengths) == 1000
