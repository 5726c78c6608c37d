"""The files that keep a saved model's end tokens, chat template and sampling defaults.

Neither a `GPT` nor a `tokenizers.Tokenizer` has a place for those, and these two may be all that
`write_checkpoint` is given. So reading a checkpoint leaves a note with its config and another with
its `tokenizers.Tokenizer`, and writing finds whichever was handed back.
"""

import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from inkstream.checkpoints.files import (
    COMPANIONS,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Settings,
    current,
    json_bytes,
)
from inkstream.checkpoints.vocabulary import read_tokenizer_json
from inkstream.config import GptConfig
from inkstream.errors import CheckpointError
from inkstream.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Note:
    files: dict[str, bytes]
    sampling_defaults: Settings
    tokens: dict[int, str | None]
    """The tokens that the files rely on. With another vocabulary, they would be wrong."""


_MARK = "written_by_inkstream"
_ATTRIBUTE = "inkstream_note"
_notes_by_config: dict[int, _Note] = {}  # by identity: different models can have equal configs


def remember(config: GptConfig, tokenizer: Tokenizer, sampling_defaults: Settings) -> None:
    note = _note(tokenizer, sampling_defaults)
    setattr(tokenizer.raw, _ATTRIBUTE, note)
    _notes_by_config[id(config)] = note
    weakref.finalize(config, _notes_by_config.pop, id(config), None)


def companion_files(
    folder: Path, config: GptConfig, tokenizer: Tokenizer | tokenizers.Tokenizer
) -> dict[str, bytes]:
    """Those that somebody else put in `folder` are kept, unless a whole `Tokenizer` is given."""
    raw = tokenizer.raw if isinstance(tokenizer, Tokenizer) else tokenizer
    note = getattr(raw, _ATTRIBUTE, None) or _notes_by_config.get(id(config))
    if isinstance(tokenizer, Tokenizer):  # as it is now, since a caller may have changed it
        return _note(tokenizer, note.sampling_defaults if note else {}).files
    present = _still_valid(current(folder), raw)
    if note is None or any(raw.id_to_token(token) != text for token, text in note.tokens.items()):
        return present
    return note.files | {name: data for name, data in present.items() if _MARK.encode() not in data}


def _note(tokenizer: Tokenizer, sampling_defaults: Settings) -> _Note:
    begin, ends = tokenizer.begin_token, tokenizer.end_tokens
    templates = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
    listed = [{"name": name, "template": text} for name, text in templates.items() if text]
    contents = {
        GENERATION_CONFIG: {**sampling_defaults, "bos_token_id": begin, "eos_token_id": ends},
        TOKENIZER_CONFIG: {**tokenizer.named_tokens, "chat_template": listed or None},
    }
    files = {name: json_bytes(settings | {_MARK: True}) for name, settings in contents.items()}
    used = {token for token in (begin, *ends, *tokenizer.special_tokens) if token is not None}
    tokens = {token: tokenizer.raw.id_to_token(token) for token in used}
    return _Note(files, sampling_defaults, tokens)


def _still_valid(folder: Path, raw: tokenizers.Tokenizer) -> dict[str, bytes]:
    files = {name: (folder / name).read_bytes() for name in COMPANIONS if (folder / name).is_file()}
    with suppress(CheckpointError):  # no vocabulary was there, so they were put there for this one
        if (
            files
            and read_tokenizer_json(folder / TOKENIZER).get_vocab().items()
            - raw.get_vocab().items()
        ):
            return {}
    return files
