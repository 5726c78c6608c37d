"""Inkstream's model package: a trainable GPT, and an engine that generates from it quickly."""

from inkstream.cache import KvCache
from inkstream.config import GptConfig
from inkstream.errors import InkstreamError
from inkstream.generation import generate
from inkstream.gpt import GPT
from inkstream.language_model import LanguageModel, load
from inkstream.options import GenerateOptions
from inkstream.results import Completion, Token

__all__ = [
    "GPT",
    "Completion",
    "GenerateOptions",
    "GptConfig",
    "InkstreamError",
    "KvCache",
    "LanguageModel",
    "Token",
    "generate",
    "load",
]
