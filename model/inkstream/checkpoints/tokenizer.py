"""Reading a model's tokenizer, with its special tokens and chat template."""

import sys
from contextlib import nullcontext
from pathlib import Path

import tokenizers

from inkstream.checkpoints.files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Settings,
    read_settings,
    read_text,
    reading,
)
from inkstream.checkpoints.hub import locate
from inkstream.errors import CheckpointError
from inkstream.text.tokenizer import Tokenizer


def read_tokenizer(name: str | Path) -> Tokenizer:
    """The tokenizer of a model of any architecture. No weights are fetched or read."""
    folder = locate(name)
    return tokenizer_in(folder, read_settings(folder / CONFIG).get("vocab_size", sys.maxsize))


def tokenizer_in(folder: Path, rows: int) -> Tokenizer:
    if not (folder / TOKENIZER).exists():
        raise CheckpointError(
            f"{folder} has no {TOKENIZER}. Save the model's tokenizer there with save_pretrained"
        )
    with reading(folder / TOKENIZER):
        raw = tokenizers.Tokenizer.from_str(read_text(folder / TOKENIZER))
    generation = read_settings(folder / GENERATION_CONFIG, optional=True)
    settings = read_settings(folder / CONFIG)
    begin = _token_ids(settings, "bos_token_id") or _token_ids(generation, "bos_token_id")
    ends = _token_ids(generation, "eos_token_id") + _token_ids(settings, "eos_token_id")
    extras = read_settings(folder / TOKENIZER_CONFIG, optional=True)
    with reading(folder / TOKENIZER_CONFIG) if extras else nullcontext():
        template, named = _chat_template(folder, extras), _named_tokens(extras)
    return Tokenizer(raw, rows, next(iter(begin), None), dict.fromkeys(ends), template, named)


def _token_ids(settings: Settings, key: str) -> list[int]:
    """The value may be a number, a list or null."""
    value = settings.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise CheckpointError(f"{key} must be a token id or a list of them. Correct the config")
    return ids


def _named_tokens(extras: Settings) -> dict[str, str]:
    return {
        name: token if isinstance(token, str) else token["content"]
        for name, token in extras.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _chat_template(folder: Path, extras: Settings) -> str | None:
    if (path := folder / CHAT_TEMPLATE).exists():
        return read_text(path)
    template: str | list[Settings] | None = extras.get("chat_template")
    if isinstance(template, list):  # several, by name
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template
