"""Opening the files of a model folder, with errors that name the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from inkstream.errors import CheckpointError

Settings = dict[str, Any]
"""The contents of a JSON file such as config.json."""

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"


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


def weight_files(folder: Path) -> list[Path]:
    """The one safetensors file of a model, or all of its shards."""
    index = folder / SHARD_INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return [folder / WEIGHTS]
    with reading(index):
        return [folder / name for name in sorted(set(read_settings(index)["weight_map"].values()))]
