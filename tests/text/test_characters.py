import pytest
import tokenizers
from transformers import AutoTokenizer

from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.checkpoints.hub import locate
from inkstream.errors import RequestError
from inkstream.text.characters import character_tokenizer
from inkstream.text.tokenizer import Tokenizer

ALPHABET = "\n aeé\u0301猫🐝"


@pytest.fixture
def tokenizer():
    return Tokenizer(character_tokenizer(ALPHABET), len(ALPHABET))


def test_a_token_is_a_whole_code_point(tokenizer):
    ids = list(range(len(ALPHABET)))
    assert tokenizer.encode(ALPHABET) == ids
    assert tokenizer.decode(ids) == ALPHABET
    assert [tokenizer.piece(token) for token in ids] == list(ALPHABET)


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ("Z", "'Z' (U+005A)"),
        ("a 犬 a Z", "'犬' (U+72AC)"),
        ("a\r\n", "'\\r' (U+000D)"),
        ("a" * 50_001 + "🦋", "'🦋' (U+1F98B)"),
    ],
    ids=["alone", "first-of-two", "unprintable", "last-of-many"],
)
def test_an_unknown_character_is_named(tokenizer, prompt, named):
    with pytest.raises(RequestError, match="not in the model's vocabulary") as refusal:
        tokenizer.encode(prompt)
    assert named in str(refusal.value)
    assert refusal.value.param == "prompt"


def test_a_pair_that_is_normalised_into_an_unknown_character_is_named(tokenizer):
    tokenizer.raw.normalizer = tokenizers.normalizers.NFC()
    with pytest.raises(RequestError, match=r"U\+0061 U\+0301"):
        tokenizer.encode("eea\u0301e")


def test_a_byte_level_vocabulary_with_gaps_gives_its_own_ids():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "end of\x04transmission\x1d 猫 🐝"
    ids = read_checkpoint(name).tokenizer.encode(text)
    assert ids == AutoTokenizer.from_pretrained(locate(name).folder).encode(text)
