"""A chat's reply, read from the JSON and the events of /v1/chat/completions."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from inkstream_client.errors import from_event
from inkstream_client.options import ChatOptions
from inkstream_client.results import Usage


@dataclass(slots=True)
class FunctionCall:
    name: str
    arguments: str
    """JSON text."""


@dataclass(slots=True)
class ToolCall:
    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


@dataclass(slots=True)
class ScoredToken:
    text: str
    logprob: float
    top_logprobs: list["ScoredToken"]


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
    finish_reason: Literal["length", "eos", "stop", "tool_calls"]
    seed: int
    usage: ChatUsage
    logprobs: list[ScoredToken] | None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        return {
            "role": "assistant",
            "content": self.text,
            "reasoning_content": self.reasoning,
            "tool_calls": [asdict(call) for call in self.tool_calls],
        }


@dataclass(slots=True)
class ChatChunk:
    """A piece of a reply. Tool calls come whole, on the last chunk, which alone has `reply`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    reply: Reply | None = None


class ChatEvents:
    """Adds up a reply. A whole answer is read as a stream of one chunk."""

    def __init__(self, options: ChatOptions) -> None:
        self.result: Reply | None = None
        self._scored = options.get("logprobs") is not None
        self._chunks: list[ChatChunk] = []
        self._calls: list[ToolCall] = []
        self._ending: Any = None

    def read(self, name: bytes, data: str) -> ChatChunk | None:
        if data.strip() in ("", "[DONE]"):
            return None
        if "error" in (fields := json.loads(data)):
            raise from_event(fields)
        if not fields["choices"]:
            reply = self._finish(fields["usage"])
            return ChatChunk(tool_calls=reply.tool_calls, reply=reply)
        (choice,) = fields["choices"]
        chunk = self._add(choice, choice["delta"])
        return chunk if chunk.text or chunk.reasoning or chunk.logprobs else None

    def read_whole(self, fields: Any) -> Reply:
        (choice,) = fields["choices"]
        self._add(choice, choice["message"])
        return self._finish(fields["usage"])

    def _add(self, choice: Any, message: Any) -> ChatChunk:
        for call in message.get("tool_calls", ()):
            if "id" in call:
                self._calls.append(ToolCall(call["id"], FunctionCall(call["function"]["name"], "")))
            self._calls[-1].function.arguments += call["function"]["arguments"]
        chunk = ChatChunk(message.get("content") or "", message.get("reasoning_content") or "")
        if choice["logprobs"]:
            chunk.logprobs = [_read_scored(entry) for entry in choice["logprobs"]["content"]]
        self._chunks.append(chunk)
        self._ending = choice
        return chunk

    def _finish(self, usage: Any) -> Reply:
        self.result = Reply(
            "".join(chunk.text for chunk in self._chunks),
            "".join(chunk.reasoning for chunk in self._chunks) or None,
            self._calls,
            self._ending["native_finish_reason"],
            self._ending["seed"],
            ChatUsage(
                usage["prompt_tokens"],
                usage["completion_tokens"],
                usage["prompt_tokens_details"]["cached_tokens"],
                usage["completion_tokens_details"]["reasoning_tokens"],
            ),
            [token for chunk in self._chunks for token in chunk.logprobs] if self._scored else None,
        )
        return self.result


def _read_scored(entry: Any) -> ScoredToken:
    alternatives = [_read_scored(other) for other in entry.get("top_logprobs", ())]
    return ScoredToken(entry["token"], entry["logprob"], alternatives)
