"""Constraints followed byte by byte, with no model."""

import numpy as np

from inkstream import GenerateOptions
from inkstream.sampling.grammar import constraint_for
from inkstream.text.tokenizer import Tokenizer
from tests.support.models import END_OF_TEXT, VOCABULARY, byte_tokenizer

BYTES = Tokenizer(byte_tokenizer(), VOCABULARY, end_tokens=[END_OF_TEXT])

# A random walk leans towards whatever closes a value, so that it ends.
_WEIGHTS = np.array(
    [
        {b'"': 25, b"]": 3, b"}": 2}.get(byte, 1 if byte.isascii() else 0.02)
        for byte in map(BYTES.token_bytes, range(VOCABULARY))
    ]
)


def compiled(tokenizer=BYTES, **options):
    return constraint_for(GenerateOptions(**options), tokenizer)


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))


def can_write(grammar, text, tokenizer=BYTES):
    """Whether the masks let `text` be a whole answer."""
    matcher = grammar.start()
    for token in tokenizer.encode(text):
        if matcher.complete or token not in allowed(matcher):
            return False
        matcher.accept(token)
    return matcher.complete or tokenizer.end_tokens[0] in allowed(matcher)


def random_answer(grammar, seed):
    matcher, rng, text = grammar.start(), np.random.default_rng(seed), b""
    while not matcher.complete:
        tokens = allowed(matcher)
        sums = _WEIGHTS[tokens].cumsum()
        token = int(tokens[sums.searchsorted(rng.random() * sums[-1])])
        matcher.accept(token)
        text += BYTES.token_bytes(token) if token != END_OF_TEXT else b""
    return text.decode()
