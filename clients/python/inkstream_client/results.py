"""What the server answers, and how each answer is read from its JSON."""

import struct
from base64 import b64decode
from dataclasses import dataclass, fields
from typing import Any, Literal


@dataclass(slots=True)
class Alternative:
    """One of the likeliest tokens at a position."""

    id: int
    text: str
    logprob: float


@dataclass(slots=True)
class Token:
    """`text` is empty while the server holds back part of a character or of a stop string."""

    id: int
    text: str
    logprob: float | None
    """None, as is `top_logprobs`, unless `logprobs` was asked for."""
    top_logprobs: list[Alternative] | None


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens the server had already computed."""


@dataclass(slots=True)
class Completion:
    """A whole answer, streamed or not."""

    text: str
    tokens: list[Token]
    finish_reason: Literal["length", "eos", "stop"]
    seed: int
    """Gives this answer again, with the same prompt and options."""
    usage: Usage


@dataclass(slots=True)
class Limits:
    max_batch: int
    max_queue: int | None
    kv_cache_tokens: int
    max_body_bytes: int
    max_recomputed_tokens: int


@dataclass(slots=True)
class ModelEntry:
    name: str
    tasks: list[Literal["generate", "chat", "embed"]]


@dataclass(slots=True)
class Info:
    """One of a server's models, and what it runs on."""

    model: str
    context_length: int
    vocab_size: int
    dimensions: int | None
    """Of an embedding model's vectors."""
    device: str
    precision: int
    backend: str
    prefix_cache: bool
    limits: Limits
    version: str
    revision: str | None
    defaults: dict[str, dict[str, Any]]
    """The default of each option, for "generate", "completions" and "chat"."""
    models: list[ModelEntry]
    """All of the server's models, this one included."""


def read_token(data: Any) -> Token:
    top = data.get("top_logprobs")
    if top is not None:
        top = [Alternative(other["id"], other["text"], other["logprob"]) for other in top]
    return Token(data["id"], data["text"], data.get("logprob"), top)


def read_completion(data: Any, tokens: list[Token] | None = None) -> Completion:
    """A stream passes its `tokens`, since its last event does not repeat them."""
    if tokens is None:
        tokens = [read_token(token) for token in data["tokens"]]
    usage = Usage(**_fields_of(Usage, data["usage"]))
    return Completion(data["text"], tokens, data["finish_reason"], data["seed"], usage)


def read_info(data: Any) -> Info:
    limits = Limits(**_fields_of(Limits, data["limits"]))
    models = [ModelEntry(**_fields_of(ModelEntry, each)) for each in data["models"]]
    return Info(**_fields_of(Info, data | {"limits": limits, "models": models}))


def read_vectors(data: Any) -> list[list[float]]:
    packed = (b64decode(each["embedding"]) for each in data["data"])
    return [list(struct.unpack_from(f"<{len(each) // 4}f", each)) for each in packed]


def _fields_of(kind: type, data: Any) -> dict[str, Any]:
    return {field.name: data[field.name] for field in fields(kind)}
