"""Opening the files of a model folder, with errors that name the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from inkstream.errors import CheckpointError

Settings = dict[str, Any]
"""The contents of a JSON file such as config.json."""

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
VOCABULARY = "vocab.json"
MERGES = "merges.txt"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODULES = "modules.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
PROMPTS_CONFIG = "config_sentence_transformers.json"

COMPANIONS = (
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    TOOL_TEMPLATE,
)
"""Optional files that give tokens their roles. They hold for one vocabulary only."""

PENDING = ".inkstream-pending"
"""A subfolder with a whole new model, which stands for the folder while it is moved into place."""

_LFS_POINTER = b"version https://git-lfs"


def current(folder: Path) -> Path:
    """Where a folder's model is whole, even if saving it was cut short."""
    return folder / PENDING if (folder / PENDING).is_dir() else folder


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for whatever goes wrong inside. The parsers raise plain `Exception`."""
    if not path.exists():
        raise CheckpointError(f"{path} is missing. Download or save the model again")
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        with suppress(OSError), path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer. Run git lfs pull") from None
        words = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        cause = " ".join(words.split())
        raise CheckpointError(
            f"{path} cannot be read ({cause}). Download or save the model again"
        ) from error


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")


def read_settings(path: Path, optional: bool = False) -> Settings:
    if optional and not path.exists():
        return {}
    with reading(path):
        settings = json.loads(read_text(path))
        if not isinstance(settings, dict):
            raise TypeError("it is not a JSON object")
        return settings


def json_bytes(settings: Settings) -> bytes:
    return f"{json.dumps(settings, indent=2)}\n".encode()
