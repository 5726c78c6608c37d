"""A tokenizer's added and named tokens, gathered from the same places as in transformers."""

from typing import Any

import tokenizers
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from inkstream.checkpoints.files import (
    ADDED_TOKENS,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    Settings,
    reading,
)
from inkstream.checkpoints.repository import Repository

_Special = dict[str | tuple[str], AddedToken | None]
"""By name, with None for a name that is switched off. A token with no name is under `(text,)`."""

_END_OF_TEXT = "<|endoftext|>"
_CLASS_DEFAULTS: dict[str, Settings] = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "pad_token", "unk_token"), _END_OF_TEXT),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def add_special_tokens(
    raw: tokenizers.Tokenizer, repository: Repository, kind: str, settings: Settings
) -> dict[str, str]:
    """Give `raw` the tokens that only other files list. Returns texts by name, as `eos_token`."""
    defaults = _CLASS_DEFAULTS.get(kind, {})
    special: _Special = {name: AddedToken(text, special=True) for name, text in defaults.items()}
    special |= _special_tokens(repository, TOKENIZER_CONFIG, settings)
    if "added_tokens_decoder" in settings:
        with reading(repository.path(TOKENIZER_CONFIG)):
            listed = settings["added_tokens_decoder"]
            raw.add_tokens([_added_token(listed[token]) for token in sorted(listed, key=int)])
    else:  # the older files count only without it
        special |= _special_tokens(repository, SPECIAL_TOKENS, repository.settings(SPECIAL_TOKENS))
        if ids := repository.settings(ADDED_TOKENS):
            with reading(repository.path(ADDED_TOKENS)):
                texts = sorted(ids, key=lambda text: int(ids[text]))
            new = [text for text in texts if raw.token_to_id(text) is None]
            marked = {token.content: token for token in special.values() if token}
            raw.add_tokens([marked.get(text, text) for text in new])

    added = {token.content for token in raw.get_added_tokens_decoder().values()}
    for token in filter(None, special.values()):
        # One that the vocabulary lacks stays text: the model has no row for it.
        if token.content not in added and raw.token_to_id(token.content) is not None:
            raw.add_special_tokens([token])
    return {
        name: token.content for name, token in special.items() if token and isinstance(name, str)
    }


def wrap_in_named_tokens(
    raw: tokenizers.Tokenizer, named: dict[str, str], settings: Settings
) -> None:
    """Honour `add_bos_token` and `add_eos_token`, for a tokenizer with no tokenizer.json."""
    before, after = (
        [named[name]] if settings.get(f"add_{name}") and name in named else []
        for name in ("bos_token", "eos_token")
    )
    ids = [(text, raw.token_to_id(text)) for text in before + after]
    raw.post_processor = TemplateProcessing([*before, "$A", *after], special_tokens=ids)


def _special_tokens(repository: Repository, file: str, settings: Settings) -> _Special:
    found: _Special = {}
    if not settings:
        return found
    with reading(repository.path(file)):
        for key, value in settings.items():
            if key in _LISTS and isinstance(value, dict):
                found |= {name: _added_token(each, special=True) for name, each in value.items()}
            elif key in _LISTS and value:
                tokens = [_added_token(each, special=True) for each in value]
                found |= {(token.content,): token for token in tokens}
            elif key.endswith("_token") and isinstance(value, str | dict | None):
                found[key] = _added_token(value, special=True) if value else None
    return found


def _added_token(value: Any, **flags: bool) -> AddedToken:
    """A file gives a token as its text, or as an object with that and its flags."""
    if not isinstance(value, dict):
        return AddedToken(value, **flags)
    stated = {flag: value[flag] for flag in _FLAGS if flag in value}
    return AddedToken(value["content"], **stated | flags)
