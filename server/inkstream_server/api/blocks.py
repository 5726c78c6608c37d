"""A reply as a row of blocks: its reasoning, its text, and then each of its calls.

OpenAI's Responses and Anthropic's Messages both answer in this form, and stream one block at a
time. A block is whole once the next has begun, so only the last can be cut off.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from inkstream.chat.replies import (
    ArgumentsDelta,
    CallStart,
    Delta,
    ReasoningDelta,
    Reply,
    ScoredToken,
    TextDelta,
)
from inkstream_server.api.streaming import ChatEvents
from inkstream_server.serving.chat_job import ChatJob

Kind = Literal["reasoning", "text", "call"]
Piece = ReasoningDelta | TextDelta | ArgumentsDelta


@dataclass(slots=True)
class Block:
    kind: Kind
    pieces: list[str] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    cut_off: bool = False

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments."""
        return "".join(self.pieces)


def blocks_of(reply: Reply) -> list[Block]:
    """An empty reply has one empty text, since programs take the first block for granted."""
    blocks = [Block("reasoning", [reply.reasoning])] if reply.reasoning else []
    if reply.text or not (blocks or reply.tool_calls):
        blocks.append(Block("text", [reply.text], reply.logprobs or []))
    blocks += [
        Block("call", [call.function.arguments], call_id=call.id, name=call.function.name)
        for call in reply.tool_calls
    ]
    blocks[-1].cut_off = reply.finish_reason == "length"
    return blocks


class BlockEvents(ChatEvents):
    """A stream of one choice, whose blocks are those of `blocks_of` its reply."""

    def __init__(self, chat: ChatJob) -> None:
        super().__init__(chat)
        self._open: Block | None = None

    @abstractmethod
    def begin(self, block: Block) -> bytes: ...

    @abstractmethod
    def extend(self, block: Block, piece: Piece) -> bytes: ...

    @abstractmethod
    def end(self, block: Block) -> bytes: ...

    @abstractmethod
    def closing(self, reply: Reply) -> bytes: ...

    def delta(self, choice: int, delta: Delta) -> bytes:
        if isinstance(delta, CallStart):
            return self._move_to(Block("call", call_id=delta.id, name=delta.name))
        kind, block, events = _KINDS[type(delta)], self._open, b""
        if not block or block.kind != kind:
            if not delta.text:  # logprobs of white space that has been trimmed away
                return b""
            events = self._move_to(block := Block(kind))
        block.pieces.append(delta.text)
        if isinstance(delta, TextDelta):
            block.logprobs += delta.logprobs
        return events + self.extend(block, delta)

    def ending(self, choice: int, reply: Reply) -> bytes:
        last = blocks_of(reply)[-1]
        events = b"" if self._open else self.begin(Block("text"))
        return events + self.end(last) + self.closing(reply)

    def _move_to(self, block: Block) -> bytes:
        events = self.end(self._open) if self._open else b""
        self._open = block
        return events + self.begin(block)


_KINDS: dict[type, Kind] = {ReasoningDelta: "reasoning", TextDelta: "text", ArgumentsDelta: "call"}
