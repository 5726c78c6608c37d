"""Inkstream's model package: a trainable GPT, and an engine that generates from it quickly.

Each name is imported on first use, so that reading a setting or an option does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inkstream.cache import KvCache
    from inkstream.chat.chunks import ChatChunk
    from inkstream.chat.replies import Reply
    from inkstream.config import GptConfig
    from inkstream.errors import InkstreamError
    from inkstream.generation import generate
    from inkstream.gpt import GPT
    from inkstream.language_model import LanguageModel, load
    from inkstream.options import GenerateOptions
    from inkstream.results import Completion, Token

__all__ = [
    "GPT",
    "ChatChunk",
    "Completion",
    "GenerateOptions",
    "GptConfig",
    "InkstreamError",
    "KvCache",
    "LanguageModel",
    "Reply",
    "Token",
    "generate",
    "load",
]

_MODULES = {
    "ChatChunk": "chat.chunks",
    "Completion": "results",
    "GPT": "gpt",
    "GenerateOptions": "options",
    "GptConfig": "config",
    "InkstreamError": "errors",
    "KvCache": "cache",
    "LanguageModel": "language_model",
    "Reply": "chat.replies",
    "Token": "results",
    "generate": "generation",
    "load": "language_model",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
