"""Keeps a caller's text from becoming the tokens that mark turns, calls and reasoning.

Before a template sees a string, the characters that open and close markers, such as `<` and `>`,
give way to stand-ins. However the template then cuts and joins strings, each marker in its output
is its own. Those are encoded as tokens, and the rest as the plain text that the caller wrote.
"""

import json
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import tokenizers

from inkstream.text.tokenizer import Tokenizer

_PRIVATE_USE = range(0x100000, 0x10FFFE)
# Rare ideographs, since Python's `repr` leaves them alone. A caller who writes a stand-in gains
# nothing: it becomes the character that it stands for, as text.
_STAND_IN, _FIRST_RANK = "\U0002a6d5\U0002a6d1\U0002a6d3", 0x20000


def _ends(marker: str) -> list[str]:
    """Its first and last punctuation, or all of it if it has none."""
    punctuation = [c for c in marker if not (c.isalnum() or c.isspace() or c in '_"\\')]
    return [punctuation[0], punctuation[-1]] if punctuation else [marker]


class Markers:
    """The special tokens, and the other added tokens that occur in `markup`."""

    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        self._tokenizer = tokenizer
        self._ids = {
            added.content: token
            for token, added in tokenizer.raw.get_added_tokens_decoder().items()
            if added.content.strip() and (added.special or added.content in markup)
        }
        self._tokens = frozenset(self._ids.values())
        ends = sorted({end for marker in self._ids for end in _ends(marker)})
        self._stand_ins = {end: _STAND_IN + chr(_FIRST_RANK + n) for n, end in enumerate(ends)}
        # A regular expression would try every marker at every place, and hold the GIL.
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._finder.add_special_tokens(list(self._ids))

    def quote(self, value: Any) -> Any:
        """Any JSON value, with stand-ins in all its strings."""
        if isinstance(value, str):
            for end, stand_in in self._stand_ins.items():
                value = value.replace(end, stand_in)
        elif isinstance(value, dict):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        elif isinstance(value, list):
            return [self.quote(item) for item in value]
        return value

    def unquote(self, text: str) -> str:
        for end, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, end)
            text = text.replace(json.dumps(stand_in)[1:-1], json.dumps(end)[1:-1])
        return text

    def encode(self, quoted: str) -> list[int]:
        """The ids of what a template made of quoted strings."""
        ids = self._tokenizer.encode(self.unquote(quoted), add_special_tokens=False)
        (found,) = self._finder.encode_batch([quoted])
        pieces = [quoted[start:stop] for start, stop in found.offsets]
        own = [self._ids[piece] for piece in pieces if piece in self._ids]
        if own == [token for token in ids if token in self._tokens]:
            return ids
        return self._aliases.encode(self._ids.get(piece, self.unquote(piece)) for piece in pieces)

    @cached_property
    def _aliases(self) -> "_Aliases":
        return _Aliases(self._tokenizer.raw, self._tokens)


class _Aliases:
    """A tokenizer that knows each marker only by a secret spelling.

    Encoding the text between markers piece by piece would not do: a marker may swallow the
    whitespace beside it, and SentencePiece treats the start of a text differently.
    """

    def __init__(self, raw: tokenizers.Tokenizer, markers: frozenset[int]) -> None:
        secret = "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in range(4))
        self._plain = tokenizers.Tokenizer(raw.model)  # shares the vocabulary
        self._plain.normalizer, self._plain.pre_tokenizer = raw.normalizer, raw.pre_tokenizer
        added = raw.get_added_tokens_decoder()
        for rank, token in enumerate(markers):
            added[token] = tokenizers.AddedToken(
                secret + chr(_PRIVATE_USE[rank]),
                lstrip=added[token].lstrip,
                rstrip=added[token].rstrip,
                normalized=False,
            )
        self._plain.add_tokens(list(added.values()))
        self._spellings = {token: each.content for token, each in added.items()}
        self._real_ids = {
            self._plain.token_to_id(spelling): token for token, spelling in self._spellings.items()
        }

    def encode(self, pieces: Iterable[int | str]) -> list[int]:
        """Each piece is a marker's id, or plain text."""
        text = "".join(p if isinstance(p, str) else self._spellings[p] for p in pieces)
        (encoding,) = self._plain.encode_batch_fast([text])
        return [self._real_ids.get(token, token) for token in encoding.ids]
