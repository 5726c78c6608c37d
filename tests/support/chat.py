"""Tiny tokenizers and models that have a chat template."""

import json
from dataclasses import replace
from functools import cache
from string import ascii_letters

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from inkstream import LanguageModel
from inkstream.backends.choice import create_backend
from inkstream.engine.engine import Engine
from inkstream.errors import RequestError
from inkstream.spec import spec_of
from inkstream.text.tokenizer import Tokenizer
from tests.support.models import TINY, byte_tokenizer, random_gpt

CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def _sentencepiece(style):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), SPACE, *ascii_letters]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    if style == "metaspace":
        raw.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        raw.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    raw.decoder = decoders.Sequence([*steps, decoders.Strip(left=1)])
    return raw


@cache
def chat_tokenizer(style="byte-level", template=CHAT_ML):
    """With no merges. The other styles, "metaspace" and "prepend", are SentencePiece's."""
    raw = byte_tokenizer() if style == "byte-level" else _sentencepiece(style)
    end = tokenizers.AddedToken("<|im_end|>", rstrip=style == "prepend", normalized=False)
    raw.add_special_tokens(["<s>", "<|im_start|>", end])
    raw.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    begin, end = raw.token_to_id("<s>"), raw.token_to_id("<|im_end|>")
    return Tokenizer(
        raw,
        raw.get_vocab_size(),
        begin,
        [end],
        template,
        {"bos_token": "<s>", "eos_token": "<|im_end|>"},
    )


def chat_model(tokenizer=None, *, max_queue=None, wrap=None, **backend_settings):
    """Like `tiny_model`, around a `chat_tokenizer`."""
    tokenizer = tokenizer or chat_tokenizer()
    config = replace(TINY, vocab_size=tokenizer.size)
    backend = create_backend(spec_of(config), random_gpt(config).state_dict(), **backend_settings)
    return LanguageModel("tiny", Engine(wrap(backend) if wrap else backend, tokenizer, max_queue))


def marked_tokenizer(template, special=(), added=(), pieces=()):
    """Byte-level, with more special and added tokens. It never encodes to one of `pieces`."""
    layout = json.loads(byte_tokenizer().to_str())
    vocabulary = {piece: token for token, piece in enumerate(sorted(layout["model"]["vocab"]))}
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    for piece in pieces:
        vocabulary.setdefault(spell(piece)[0][0], len(vocabulary))
    layout["model"]["vocab"], layout["added_tokens"] = vocabulary, []
    raw = tokenizers.Tokenizer.from_str(json.dumps(layout))
    raw.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", *special])
    raw.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added])
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
    ends = [raw.token_to_id("<|im_end|>")]
    return Tokenizer(raw, raw.get_vocab_size(), None, ends, template, named)


class ForbiddenError(RequestError):
    """A turn's constraint does not allow the next token of a script."""


class Script:
    """A constraint that makes any model write `ids`, if the turn's own constraint allows them."""

    def __init__(self, ids, size, constraint=None):
        self._ids, self._size, self._constraint = ids, size, constraint
        self.masked = 0
        """How many of the tokens the turn's constraint had a mask for."""

    def start(self):
        self._inner, self._place = self._constraint and self._constraint.start(), 0
        return self

    @property
    def complete(self):
        return bool(self._inner and self._inner.complete)

    def mask(self):
        word, bit = divmod(self._ids[self._place], 32)
        if self._inner and (allowed := self._inner.mask()) is not None:
            self.masked += 1
            if not allowed[word] >> bit & 1:
                raise ForbiddenError(f"token {self._place} is forbidden")
        only = np.zeros(-(-self._size // 32), np.uint32)
        only[word] = 1 << bit
        return only

    def fork(self):
        return None

    def accept(self, token):
        self._place += 1
        if self._inner:
            self._inner.accept(token)
