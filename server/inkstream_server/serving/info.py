"""What GET /info says about a model and the server."""

from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel

from inkstream.language_model import LanguageModel
from inkstream.lengths import MAX_RECOMPUTED_TOKENS
from inkstream_server.serving.defaults import Defaults, Kind
from inkstream_server.settings import MAX_BODY_BYTES, Settings

VERSION = version("inkstream")

Task = Literal["generate", "chat", "embed"]


class ModelEntry(BaseModel):
    name: str
    tasks: list[Task]


class Limits(BaseModel):
    max_batch: int
    max_queue: int | None
    kv_cache_tokens: int
    max_body_bytes: int
    max_recomputed_tokens: int


class Info(BaseModel):
    model: str
    revision: str | None
    context_length: int
    vocab_size: int
    dimensions: int | None
    device: str
    precision: int
    backend: str
    prefix_cache: bool
    limits: Limits
    defaults: dict[Kind, dict[str, Any]]
    models: list[ModelEntry]
    version: str


def describe(
    name: str,
    model: LanguageModel,
    settings: Settings,
    defaults: Defaults,
    models: list[ModelEntry],
) -> Info:
    engine, backend = model.engine, model.engine.backend
    embeds = model.job == "embed"
    described = {} if embeds else defaults.describe()
    if model.tokenizer.chat_template is None:
        described.pop("chat", None)
    return Info(
        model=name,
        revision=model.card.revision,
        context_length=model.context,
        vocab_size=model.tokenizer.size,
        dimensions=model.embedder.dimensions if embeds else None,
        device=backend.device,
        precision=backend.precision,
        backend=backend.name,
        prefix_cache=settings.shares_prefixes,
        limits=Limits(
            max_batch=backend.capacity.max_batch,
            max_queue=engine.max_queue,
            kv_cache_tokens=engine.lengths.kv_tokens,
            max_body_bytes=MAX_BODY_BYTES,
            max_recomputed_tokens=MAX_RECOMPUTED_TOKENS,
        ),
        defaults=described,
        models=models,
        version=VERSION,
    )
