"""Loads several models into one memory budget."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from inkstream.language_model import LanguageModel, load
from inkstream.settings import LoadSettings


def load_together(sources: Mapping[str, str | Path], **settings: Any) -> dict[str, LanguageModel]:
    """Each model by its name. `kv_cache_mb` is for all of them, in equal parts."""
    if total := LoadSettings.checked(**settings).kv_cache_mb:
        settings["kv_cache_mb"] = max(1, total // len(sources))
    with ExitStack() as on_failure:
        models = {
            name: on_failure.enter_context(load(source, **settings))
            for name, source in sources.items()
        }
        on_failure.pop_all()
    return models
