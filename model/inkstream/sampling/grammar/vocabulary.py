"""A model's tokens as llguidance knows them."""

import json
import re
import threading
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer, TokenizerWrapper

from inkstream.text.tokenizer import Tokenizer

_tries: WeakKeyDictionary[Tokenizer, LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


def token_trie(tokenizer: Tokenizer) -> LLTokenizer:
    """llguidance's index of a vocabulary, built on first use."""
    with _building:
        if tokenizer not in _tries:
            vocabulary = _Vocabulary(tokenizer)
            ends = [*tokenizer.end_tokens, vocabulary.eos_token_id]
            _tries[tokenizer] = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)
        return _tries[tokenizer]


def literal(text: str, tokenizer: Tokenizer) -> str:
    """Lark for exactly `text`. An added token in it must be drawn as that token, not spelt out."""
    added = tokenizer.raw.get_added_tokens_decoder().items()
    ids = {token.content: number for number, token in added if token.content in text}
    longest_first = sorted(ids, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if ids else [text]
    terms = [
        f"<[{ids[part]}]>" if part in ids else json.dumps(part, ensure_ascii=False)
        for part in parts
        if part
    ]
    return " ".join(terms) or '""'


class _Vocabulary:
    """The very bytes that the text stream shows, and a spare end token for models with none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.eos_token_id = tokenizer.size
        self.tokens = [*map(tokenizer.token_bytes, range(tokenizer.size)), b"<end>"]
        self.special_token_ids = [
            *{*tokenizer.special_tokens, *tokenizer.end_tokens, tokenizer.size}
        ]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing would tokenize
