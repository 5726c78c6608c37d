"""A message and its content blocks, whole or as events.

A `tool_use` block cannot say that it was cut off, and clients complete half-written JSON. So a call
is left out unless it is whole, and a stream holds it back until then.
"""

from uuid import uuid4

from msgspec import Raw

from inkstream.chat.replies import Reply
from inkstream.engine.request import Stopped
from inkstream.results import Completion, Token
from inkstream_server.api.anthropic.errors import error_body
from inkstream_server.api.anthropic.requests import MessagesBody
from inkstream_server.api.blocks import Block, BlockEvents, Piece, blocks_of
from inkstream_server.api.bodies import Fields
from inkstream_server.http.errors import HttpError
from inkstream_server.http.wire import event
from inkstream_server.serving.chat_job import ChatJob

SIGNATURE = "unsigned"
"""Nothing checks it, but clients send back only the thinking that has one."""

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Answer:
    def __init__(self, model: str, body: MessagesBody, chat: ChatJob) -> None:
        self._chat = chat
        self._omits_thinking = body.thinking.display == "omitted"
        self.eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self.started: Fields = {
            "id": f"msg_{uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": chat.prompt_tokens, "output_tokens": 0},
        }

    def shows(self, block: Block) -> bool:
        if block.kind == "reasoning":
            return not self._omits_thinking
        return block.kind == "text" or not block.cut_off

    def finished(self, end: Completion) -> Fields:
        _, reply = self._chat.read(0, end)
        assert reply
        content = [_content(block) for block in blocks_of(reply) if self.shows(block)]
        return self.started | {"content": content, "usage": _usage(reply), **_ending(reply, end)}


def _content(block: Block) -> Fields:
    if block.kind == "call":
        arguments = Raw(block.text or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        signature = SIGNATURE if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _ending(reply: Reply, end: Completion | None) -> Fields:
    reason, stop = _STOP_REASONS.get(reply.finish_reason, "end_turn"), None
    if reason == "end_turn" and isinstance(end, Stopped):
        reason, stop = "stop_sequence", end.stop_string
    return {"stop_reason": reason, "stop_sequence": stop, "seed": reply.seed}


def _usage(reply: Reply) -> Fields:
    """Here the input's tokens leave out those that came from the cache."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class MessageEvents(BlockEvents):
    def __init__(self, chat: ChatJob, answer: Answer) -> None:
        super().__init__(chat)
        self._answer = answer
        self._index = -1  # of the latest block that was started
        self._is_live = False  # whether the open block goes out as it is written
        self._end: Completion | None = None

    def opening(self) -> bytes:
        return _event("message_start", message=self._answer.started)

    def update(self, number: int, news: Token | Completion) -> bytes:
        if isinstance(news, Completion):
            self._end = news
        return super().update(number, news)

    def begin(self, block: Block) -> bytes:
        is_held = block.kind == "call" and block.name not in self._answer.eager_tools
        self._is_live = self._answer.shows(block) and not is_held
        return self._start(block) if self._is_live else b""

    def extend(self, block: Block, piece: Piece) -> bytes:
        return self._delta(*_DELTAS[block.kind], piece.text) if self._is_live else b""

    def end(self, block: Block) -> bytes:
        if not self._answer.shows(block):
            return b""
        events = b""
        if not self._is_live:
            events = self._start(block) + self._delta(*_DELTAS[block.kind], block.text)
        if block.kind == "reasoning":
            events += self._delta("signature_delta", "signature", SIGNATURE)
        return events + _event("content_block_stop", index=self._index)

    def closing(self, reply: Reply) -> bytes:
        events = _event("message_delta", delta=_ending(reply, self._end), usage=_usage(reply))
        return events + _event("message_stop")

    def error(self, error: HttpError) -> bytes:
        return event(error_body(error), b"error")

    def _start(self, block: Block) -> bytes:
        self._index += 1
        empty = _content(Block(block.kind, call_id=block.call_id, name=block.name))
        return _event("content_block_start", index=self._index, content_block=empty)

    def _delta(self, kind: str, key: str, text: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, key: text})


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, kind.encode())
