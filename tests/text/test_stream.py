"""Text leaves as soon as it is safe and no sooner, however its bytes are cut into tokens."""

from itertools import combinations, pairwise

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, pre_tokenizers

from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.errors import CheckpointError
from inkstream.text.stream import TextStream
from inkstream.text.tokenizer import Tokenizer
from tests.support.backends import model_on, scripted_backend

SENTENCE = "A naïve café 🦉👩‍👧 writes 日本語,  twice\n\tover. Done"


def safe_text(data, stops, last):
    """What may have been shown of `data` in all, and whether a stop string has appeared."""
    text = data.decode(errors="replace")
    if not last and any(
        (data + rest).decode(errors="replace")[:-1] == text[:-1]
        for rest in (b"\x80", b"\xa0")  # one of these continues any unfinished character
    ):
        text = text[:-1]
    for place in range(len(text)):
        if text.startswith(tuple(stops), place):
            return text[:place], True
    for place in range(0 if last else len(text)):
        if any(stop.startswith(text[place:]) for stop in stops):
            return text[:place], False
    return text, False


def assert_safe_and_prompt(pieces, stops):
    stream, shown = TextStream(stops), ""
    for count, piece in enumerate(pieces, 1):
        last = count == len(pieces)
        shown += stream.push(piece, last)
        assert (shown, stream.stopped) == safe_text(b"".join(pieces[:count]), stops, last), pieces
        if stream.stopped:
            return


@pytest.mark.parametrize(
    ("data", "stops"),
    [
        ("a🦉é日".encode(), []),
        ("日本語x".encode(), ["本語"]),
        ("a🦉🦊b".encode(), ["🦊", "🦉🦉"]),
        (b"aaabaab.", ["aab."]),
        (b"one\n\ntwo", ["\n\n", "two"]),
        (b"xabcd", ["abcd", "bc"]),
        (b"so <en", ["<end>"]),
        (b"\xff\x80a\xe6\x97b\xf0\x9f", []),
        (b"a\xe6\x97", ["\ufffd"]),
    ],
    ids=ascii,
)
def test_every_cut(data, stops):
    for count in range(len(data)):
        for cuts in combinations(range(1, len(data)), count):
            assert_safe_and_prompt([data[a:b] for a, b in pairwise([0, *cuts, None])], stops)


@settings(max_examples=300)
@given(
    st.lists(st.lists(st.sampled_from(b"aab\xc3\xa9"), max_size=4).map(bytes), max_size=10),
    st.lists(st.text("abé", min_size=1, max_size=5), max_size=4),
)
def test_random_pieces_and_stop_strings(pieces, stops):
    assert_safe_and_prompt(pieces, stops)


def sentencepiece_tokenizer():
    """As Llama 2's is made: U+2581 for a space, and a token for each byte of unknown text."""
    merges = [("▁", "t"), ("▁t", "w"), ("o", "n"), ("on", "e"), ("▁", "D"), ("日", "本")]
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁twoneDé日本"]
    vocabulary = {piece: n for n, piece in enumerate(pieces + list(map("".join, merges)))}
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    raw.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    raw.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(raw, len(vocabulary))


@pytest.fixture(
    scope="module",
    params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "sentencepiece"],
)
def tokenizer(request):
    if request.param == "sentencepiece":
        return sentencepiece_tokenizer()
    return read_checkpoint(request.param).tokenizer


def replayed(tokenizer, prompt, ids, **fields):
    with model_on(scripted_backend(ids), tokenizer) as model:
        completion = model.generate(prompt, max_new_tokens=len(ids), **fields)
    assert "".join(token.text for token in completion.tokens) == completion.text
    return completion


def test_an_answer_continues_its_prompt_at_every_cut(tokenizer):
    """In particular, a space that begins the answer is kept."""
    ids, decode = tokenizer.encode(SENTENCE), tokenizer.raw.decode
    whole = [cut for cut in range(1, len(ids)) if SENTENCE.startswith(decode(ids[:cut]))]
    for cut in range(1, len(ids)):
        beginning = replayed(tokenizer, ids[:1], ids[:cut]).text
        ending = replayed(tokenizer, ids[:cut], ids[cut:]).text
        if cut in whole:
            assert (beginning, beginning + ending) == (decode(ids[:cut]), SENTENCE)
        else:
            assert beginning[-1] == ending[0] == "\ufffd"
            assert SENTENCE.startswith(beginning[:-1])
            assert SENTENCE.endswith(ending.lstrip("\ufffd"))
    assert 5 < len(whole) < len(ids) - 1


@pytest.mark.parametrize("length", [1, 2, 7])
def test_a_stop_string_may_begin_and_end_anywhere_among_the_tokens(tokenizer, length):
    ids = tokenizer.encode(SENTENCE)
    for start in range(len(SENTENCE)):
        stop = SENTENCE[start : start + length]
        completion = replayed(tokenizer, ids[:1], ids, stop=stop)
        assert (completion.text, completion.finish_reason) == (SENTENCE.split(stop)[0], "stop")


def test_every_token_has_the_text_that_its_tokenizer_decodes(tokenizer):
    first, ids = tokenizer.encode("A"), range(tokenizer.size)
    pairs = [[*first, token] for token in ids]
    expected = tokenizer.raw.decode_batch(pairs, skip_special_tokens=False)
    for token, text in zip(ids, expected, strict=True):
        assert f"A{tokenizer.piece(token)}" == text or text == "\ufffd\ufffd"


def test_a_tokenizer_whose_bytes_are_unknown_is_refused():
    raw = tokenizers.Tokenizer(tokenizers.models.WordPiece({"a": 0}))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    with pytest.raises(CheckpointError, match="BPEDecoder"):
        Tokenizer(raw, 1)


_PIECES = st.text("ab", min_size=1, max_size=3)


@given(
    st.lists(st.tuples(_PIECES, st.just("")) | st.tuples(st.just(""), st.just("<x>")), max_size=8),
    st.lists(st.text("ab<x>", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_a_stop_string_is_found_with_or_without_the_hidden_tokens(pieces, stops):
    stream, out, shown, marked = TextStream(stops), "", "", ""
    for piece, hidden in pieces:
        out += stream.push(piece.encode(), hidden=hidden)
        shown, marked = shown + piece, marked + piece + hidden
        cuts = [shown.find(stop) for stop in stops if stop in shown]
        before = [marked[: marked.find(stop)] for stop in stops if stop in marked]
        cuts += [text.count("a") + text.count("b") for text in before]
        assert stream.stopped == bool(cuts)
        if cuts:
            assert out == shown[: min(cuts)]
            return
    assert out + stream.push(b"", last=True) == shown
