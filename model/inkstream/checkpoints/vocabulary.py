"""Building the `tokenizers.Tokenizer` that a model's files describe."""

from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from inkstream.checkpoints.files import (
    MERGES,
    TOKENIZER,
    VOCABULARY,
    Settings,
    read_text,
    reading,
)
from inkstream.checkpoints.repository import Repository
from inkstream.errors import CheckpointError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# Where Qwen's tokenizer cuts a text before it merges bytes.
_QWEN_PIECES = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def has_vocabulary(repository: Repository) -> bool:
    return repository.has(TOKENIZER) or (repository.has(VOCABULARY) and repository.has(MERGES))


def read_vocabulary(repository: Repository, kind: str, settings: Settings) -> tokenizers.Tokenizer:
    """`kind` is the tokenizer's class in transformers, and `settings` are that class's."""
    if repository.has(TOKENIZER):
        raw = read_tokenizer_json(repository.path(TOKENIZER))
        if kind == "LlamaTokenizer" and getattr(raw.model, "byte_fallback", False):
            _set_prefix_space(raw, settings)
        elif kind == "BertTokenizer":
            _set_bert_normalizer(raw, settings)
        elif kind == "XLMRobertaTokenizer":
            _split_at_white_space(raw, settings)
        return raw
    if has_vocabulary(repository) and kind in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        return _from_merges(repository, kind, bool(settings.get("add_prefix_space")))
    raise CheckpointError(
        f"{repository.name} has no {TOKENIZER}. "
        "Load the model's tokenizer with transformers, and save it there with save_pretrained"
    )


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    with reading(path):
        return tokenizers.Tokenizer.from_str(read_text(path))


def _set_prefix_space(raw: tokenizers.Tokenizer, settings: Settings) -> None:
    """Llama 2's file puts a space after every special token. Only `legacy` asks for that."""
    scheme = "always" if settings.get("legacy") else "first"
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        steps.append(decoders.Strip(" ", left=1))
    raw.normalizer = None
    raw.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    raw.decoder = decoders.Sequence(steps)


def _set_bert_normalizer(raw: tokenizers.Tokenizer, settings: Settings) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree, transformers follows the first."""
    raw.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=None if (strip := settings.get("strip_accents")) is None else bool(strip),
        lowercase=bool(settings.get("do_lower_case", True)),
    )


def _split_at_white_space(raw: tokenizers.Tokenizer, settings: Settings) -> None:
    """As SentencePiece does. Some of XLM-RoBERTa's files would keep a space at a text's end."""
    scheme = "never" if settings.get("add_prefix_space") is False else "always"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE, scheme)]
    raw.pre_tokenizer = pre_tokenizers.Sequence(steps)


def lower_case_first(raw: tokenizers.Tokenizer) -> None:
    later = [raw.normalizer] if raw.normalizer else []
    raw.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])


def _from_merges(repository: Repository, kind: str, prefix_space: bool) -> tokenizers.Tokenizer:
    vocabulary, path = repository.settings(VOCABULARY), repository.path(MERGES)
    with reading(repository.path(VOCABULARY)):
        tokenizers.models.BPE(vocabulary, [])  # so that a fault is blamed on the right file
    with reading(path):
        lines = [line for line in read_text(path).splitlines() if not line.startswith("#version")]
        merges = [(left, right) for left, right in filter(None, map(str.split, lines))]
        if not merges:  # every text would be spelt byte by byte, with no error
            raise ValueError("it has no merges")
        raw = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    raw.decoder = decoders.ByteLevel()
    if kind == "GPT2Tokenizer":
        raw.pre_tokenizer = pre_tokenizers.ByteLevel(prefix_space)
    else:
        split = pre_tokenizers.Split(tokenizers.Regex(_QWEN_PIECES), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(prefix_space, use_regex=False)
        raw.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        raw.normalizer = normalizers.NFC()
    return raw
