"""The character tokenizer: a token is one Unicode code point."""

import tokenizers


def character_tokenizer(alphabet: str) -> tokenizers.Tokenizer:
    """A character's id is its place in `alphabet`. It is BPE with nothing to merge."""
    vocabulary = {character: token for token, character in enumerate(alphabet)}
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    raw.decoder = tokenizers.decoders.Fuse()
    return raw
