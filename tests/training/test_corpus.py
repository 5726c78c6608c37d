import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inkstream import InkstreamError
from inkstream.text.characters import character_tokenizer
from inkstream.training.corpus import PIECE_CHARACTERS, read_corpus
from tests.training.support import TEXT, write_text

CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")


@settings(max_examples=30)
@given(content=st.text(CHARACTERS, min_size=11))
def test_ids_are_those_of_the_tokenizer(tmp_path_factory, content):
    corpus = read_corpus(write_text(tmp_path_factory.mktemp("text"), content), context=1)
    assert corpus.alphabet == "".join(sorted(set(content)))
    assert corpus.ids.tolist() == character_tokenizer(corpus.alphabet).encode(content).ids


@pytest.mark.parametrize("late", [254, 255, 70_000])
def test_characters_that_turn_up_late_widen_the_ids(tmp_path, late):
    content = "z\U0010ffff" * PIECE_CHARACTERS + "".join(chr(0x10000 + n) for n in range(late))
    corpus = read_corpus(write_text(tmp_path, content), context=8)
    assert corpus.decode(corpus.ids) == content


@pytest.mark.parametrize(
    "saved", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r")], ids=range(3)
)
def test_a_bom_and_line_ends_change_nothing(text, saved):
    clean = read_corpus(text, context=8)
    text.write_bytes(saved.encode())
    corpus = read_corpus(text, context=8)
    assert (corpus.decode(corpus.ids), corpus.digest) == (TEXT, clean.digest)


def test_the_last_tenth_is_for_validation(tmp_path):
    corpus = read_corpus(write_text(tmp_path, "a" * 72 + "b" * 9), context=8)
    assert (corpus.decode(corpus.training), corpus.decode(corpus.validation)) == ("a" * 72, "b" * 9)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"a" * 80, "it has 80 characters, and a context of 8 needs 81"),
        ("tea\ncafé\n".encode("latin-1"), "not UTF-8 text: line 2 has the byte 0xE9"),
        (b"line\n" * 100_000 + b"\xe7\x8c", "line 100,001 has the byte 0xE7"),
        (TEXT.encode("utf-16"), "line 1 has the byte 0xFF"),
        ("plain words".encode("utf-16-le"), "line 1 has the byte 0x00"),
    ],
    ids=["empty", "only-bom", "short", "latin-1", "cut", "utf-16", "utf-16-without-bom"],
)
def test_a_file_that_cannot_be_trained_on_is_refused(text, data, message):
    text.write_bytes(data)
    with pytest.raises(InkstreamError, match=message):
        read_corpus(text, context=8)


@pytest.mark.parametrize(("name", "cause"), [("gone.txt", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(InkstreamError, match=cause):
        read_corpus(tmp_path / name, context=8)


def test_memory_is_a_small_multiple_of_the_file(tmp_path):
    path = write_text(tmp_path, ("one emoji makes a string four bytes wide " * 99 + "🐝") * 4000)
    tracemalloc.start()
    try:
        read_corpus(path, context=8)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * path.stat().st_size
