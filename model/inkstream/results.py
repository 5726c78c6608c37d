"""What a generation gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["length", "eos", "stop"]


@dataclass(slots=True)
class Alternative:
    """A likely token at some position, with its own piece of text."""

    id: int
    text: str
    logprob: float


@dataclass(slots=True)
class Token:
    """A sampled token. `text` is whatever became safe to show with it, and may be empty."""

    id: int
    text: str
    logprob: float | None = None
    top_logprobs: list[Alternative] | None = None


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(slots=True)
class Completion:
    """`text` is the texts of `tokens`, joined. `seed` replays the answer."""

    text: str
    tokens: list[Token]
    finish_reason: FinishReason
    seed: int
    usage: Usage
