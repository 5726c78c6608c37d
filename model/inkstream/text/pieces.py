"""Encodes a long text piece by piece, with the ids that it has as a whole.

`tokenizers` takes over 300 bytes for each word in hand, and a word may be a single character.
"""

from itertools import pairwise

import tokenizers

PIECE_CHARACTERS = 2**17
REACH = 256
"""How many characters on each side of a cut are examined."""


def encode_in_pieces(raw: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    places = range(PIECE_CHARACTERS, len(text) - REACH, PIECE_CHARACTERS)
    cuts = [cut for place in places if (cut := _cut_near(raw, text, place))]
    if not cuts:
        return _encode(raw, text, add_special_tokens)
    sample = text[cuts[0] : cuts[0] + REACH]
    ids, closing = special_tokens_around(raw, sample) if add_special_tokens else ([], [])
    for start, stop in pairwise([0, *cuts, len(text)]):
        ids += _encode(raw, text[start:stop])
    ids += closing
    return ids


def special_tokens_around(raw: tokenizers.Tokenizer, sample: str) -> tuple[list[int], list[int]]:
    """The ids that go before every text, and those that go after it, as a sample shows them."""
    encoding = raw.encode(sample)
    own = [index for index, part in enumerate(encoding.sequence_ids) if part is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])


def _cut_near(raw: tokenizers.Tokenizer, text: str, place: int) -> int | None:
    """The end of a word, at which a cut changes no id. No token spans two words."""
    if raw.pre_tokenizer is None:
        return None

    def word_ends(reach: int) -> set[int]:
        words = raw.pre_tokenizer.pre_tokenize_str(text[place - reach : place + reach])
        return {place - reach + end for _, (_, end) in words}

    # Some ends depend on text out of reach: those in white space, and those that move with the
    # reach, as between groups of three digits.
    ends = word_ends(REACH) & word_ends(REACH + 1) & set(range(place, place + REACH // 2))
    cut = min((end for end in ends if not text[end - 1].isspace()), default=None)
    if cut is None:
        return None
    before, after = text[cut - REACH : cut], text[cut : cut + REACH]
    later = _encode(raw, after)
    return cut if later and _encode(raw, before) + later == _encode(raw, before + after) else None


def _encode(raw: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Of the two, only the batch method lets other threads run meanwhile.
    (encoding,) = raw.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encoding.ids
    return ids
