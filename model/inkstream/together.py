"""Loads several models into one memory budget."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from inkstream.backends.choice import device_for, packs
from inkstream.backends.cpu.image import Image
from inkstream.backends.neighbours import Neighbours
from inkstream.checkpoints.files import MODULES
from inkstream.checkpoints.source import locate_model
from inkstream.forks import fork_safe
from inkstream.language_model import LanguageModel, start_model
from inkstream.loading.model import Model, open_model
from inkstream.settings import LoadSettings


@fork_safe()
def load_together(sources: Mapping[str, str | Path], **settings: Any) -> dict[str, LanguageModel]:
    """Each model by its name. `kv_cache_mb` is for all of them, in equal parts.

    All are opened before any is started, since each KV cache must leave room for all the weights.
    """
    asked = LoadSettings.checked(**settings)
    part = asked.kv_cache_mb and max(1, asked.kv_cache_mb // len(sources))
    asked = asked.model_copy(update={"device": device_for(asked), "kv_cache_mb": part})
    own = [_beside_others(each, asked) if len(sources) > 1 else asked for each in sources.values()]
    opened = [open_model(*each, packs(asked)) for each in zip(sources.values(), own, strict=True)]
    sizes = [_weight_bytes(model, asked) for model, _ in opened]
    with ExitStack() as on_failure:
        models = {}
        for index, (name, source) in enumerate(sources.items()):
            neighbours = Neighbours(sizes[:index], sizes[index + 1 :])
            started = start_model(source, *opened[index], own[index], neighbours)
            models[name] = on_failure.enter_context(started)
        on_failure.pop_all()
    return models


def _weight_bytes(model: Model, asked: LoadSettings) -> int:
    if isinstance(model.weights, Image):
        return sum(each.nbytes for each in model.weights.constants.values())
    return model.parameters * asked.precision // 8


def _beside_others(source: str | Path, asked: LoadSettings) -> LoadSettings:
    """An embedding model has no 4 bits and no chat, which its neighbours may still want."""
    if not locate_model(source).having(MODULES).has(MODULES):
        return asked
    return asked.model_copy(update={"precision": max(8, asked.precision), "chat_template": None})
