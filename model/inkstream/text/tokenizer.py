"""A model's `tokenizer.json`, with the exact bytes that each token stands for."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property

import tokenizers

from inkstream.errors import CheckpointError, RequestError
from inkstream.text.pieces import encode_in_pieces

# A byte-level vocabulary spells printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_NO_SUCH_TOKEN = "<a token that no vocabulary has>"


def _byte_level(token: str) -> bytes:
    if all(character in _BYTE_OF for character in token):
        return bytes(_BYTE_OF[character] for character in token)
    return token.encode()


def _sentencepiece(token: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


def _wordpiece(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else f" {token}").encode()


_SPELLINGS: dict[tuple[str, ...], Callable[[str], bytes]] = {
    ("ByteLevel",): _byte_level,
    ("Metaspace",): _sentencepiece,
    ("Replace", "ByteFallback", "Fuse"): _sentencepiece,
    ("Replace", "ByteFallback", "Fuse", "Strip"): _sentencepiece,
    ("WordPiece",): _wordpiece,
    ("Fuse",): str.encode,
}


def _spelling(raw: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    decoder = json.loads(raw.decoder.__getstate__()) if raw.decoder else {"type": "none"}
    steps = tuple(step["type"] for step in decoder.get("decoders", [decoder]))
    if steps not in _SPELLINGS:
        raise CheckpointError(
            f"the tokenizer's decoder ({', '.join(steps)}) is not supported. "
            "Use a byte-level, SentencePiece-style, WordPiece or character tokenizer"
        )
    return _SPELLINGS[steps]


class Tokenizer:
    """`begin_token` starts an empty prompt, and any of `end_tokens` ends a generation."""

    def __init__(
        self,
        raw: tokenizers.Tokenizer,
        model_vocabulary: int,
        begin_token: int | None = None,
        end_tokens: Collection[int] = (),
        chat_template: str | None = None,
        named_tokens: Mapping[str, str] = {},
        tool_template: str | None = None,
    ) -> None:
        raw.no_truncation()  # a saved tokenizer remembers the settings of its last use
        raw.no_padding()
        self._spell = _spelling(raw)
        self.by_character = self._spell is str.encode
        model = raw.model
        if isinstance(model, tokenizers.models.BPE) and model.unk_token in (None, _NO_SUCH_TOKEN):
            # BPE drops what it cannot spell, but fails if it is given a stand-in that is missing.
            # A byte-level model was trained with its few missing bytes dropped, so they still are.
            model.unk_token = None if self._spell is _byte_level else _NO_SUCH_TOKEN
        self.raw = raw
        self.size: int = min(raw.get_vocab_size(), model_vocabulary)
        """Ids below this are known both to the tokenizer and to the model."""
        self.begin_token = begin_token if begin_token in range(self.size) else None
        self.end_tokens = tuple(token for token in end_tokens if token in range(self.size))
        self.chat_template = chat_template
        self.tool_template = tool_template
        """Takes the place of `chat_template` when there are tools. Few models have one."""
        self.named_tokens = named_tokens
        """Texts such as `bos_token`, under the names by which the chat template knows them."""
        self._added = raw.get_added_tokens_decoder()
        self.special_tokens = frozenset(
            token for token, added in self._added.items() if added.special
        )
        self.token_bytes = cache(self._token_bytes)

    @cached_property
    def longest_token(self) -> int:
        """No token covers more characters than this."""
        return max(map(len, self.raw.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"prompt is not valid Unicode: character {error.start} is a lone surrogate",
                "prompt",
            ) from None
        if (ids := self._try_encode(text, add_special_tokens)) is None:
            unknown = self._find_unknown(text)
            points = " ".join(f"U+{ord(character):04X}" for character in unknown)
            raise RequestError(
                f"prompt has the character {unknown!r} ({points}), which is not in the model's "
                "vocabulary. Remove or replace it",
                "prompt",
            )
        return ids

    def decode(self, tokens: list[int]) -> str:
        """The text that `tokens` were encoded from, special tokens included."""
        self.check(tokens, "tokens")
        text: str = self.raw.decode(tokens, skip_special_tokens=False)
        return text

    def piece(self, token: int) -> str:
        """One token's own text. Part of a character shows as U+FFFD."""
        return self.token_bytes(token).decode(errors="replace")

    def check(self, tokens: list[int], param: str) -> None:
        """Refuse anything that is not an id of the vocabulary."""
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.size:
                raise RequestError(
                    f"{param} has token id {token!r}, but ids run from 0 to {self.size - 1}", param
                )

    def _try_encode(self, text: str, add_special_tokens: bool = False) -> list[int] | None:
        """None if the vocabulary cannot spell all of `text`."""
        try:
            return encode_in_pieces(self.raw, text, add_special_tokens)
        except Exception as error:  # tokenizers has no error types
            if _NO_SUCH_TOKEN in str(error):
                return None
            raise

    def _find_unknown(self, text: str) -> str:
        """The first character that cannot be spelt, or a pair that is normalised into one."""
        if middle := len(text) // 2:
            for half in (text[:middle], text[middle:]):
                if self._try_encode(half) is None:
                    return self._find_unknown(half)
        return text[max(0, middle - 1) : middle + 1]

    def _token_bytes(self, token: int) -> bytes:
        # SentencePiece spells the spaces in its added tokens too, such as Gemma's indents.
        if token in self._added and self._spell is not _sentencepiece:
            content: str = self._added[token].content
            return content.encode()
        return self._spell(self.raw.id_to_token(token) or "")
