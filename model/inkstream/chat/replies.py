"""What a chat gives back: deltas while it runs, and then a `Reply` that they add up to."""

from dataclasses import dataclass, field
from typing import Literal

from inkstream.chat.messages import Message, ToolCall
from inkstream.results import Alternative, FinishReason, Usage


@dataclass(slots=True)
class ScoredToken:
    """A token of a reply's text. `text` and `data` are its share, so both join up to that text."""

    id: int
    text: str
    data: bytes
    logprob: float
    top_logprobs: list[Alternative]


@dataclass(slots=True)
class TextDelta:
    text: str
    logprobs: list[ScoredToken] = field(default_factory=list)


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class CallStart:
    """`index` counts the reply's calls from 0."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """A piece of the JSON text of the latest call's arguments."""

    index: int
    text: str


Delta = ReasoningDelta | TextDelta | CallStart | ArgumentsDelta
"""Reasoning comes first, then text, then the calls one by one. They never interleave."""


@dataclass(slots=True)
class ChatUsage(Usage):
    reasoning_tokens: int
    """How many of the completion's tokens were reasoning."""


@dataclass(slots=True)
class Reply:
    """With the reason "tool_calls" every call is valid. With "length" the last may be cut off."""

    text: str
    reasoning: str | None
    tool_calls: list[ToolCall]
    finish_reason: FinishReason | Literal["tool_calls"]
    seed: int
    usage: ChatUsage
    logprobs: list[ScoredToken] | None = None

    @property
    def message(self) -> Message:
        """The reply as the next message of its conversation."""
        return Message(
            role="assistant",
            content=self.text,
            reasoning_content=self.reasoning,
            tool_calls=self.tool_calls,
        )
