"""A reply as the library streams it: text, reasoning and calls all come in one kind of chunk."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from inkstream.chat.messages import ToolCall
from inkstream.chat.reader import Reader
from inkstream.chat.replies import Delta, ReasoningDelta, Reply, ScoredToken, TextDelta
from inkstream.results import Completion, Token


@dataclass(slots=True)
class ChatChunk:
    """Each field, joined over a stream, is the reply's field of that name."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """They come whole, on the last chunk."""
    logprobs: list[ScoredToken] = field(default_factory=list)
    reply: Reply | None = None
    """Only the last chunk has it."""


def read_chunks(
    tokens: Generator[Token, None, Completion], reader: Reader
) -> Generator[ChatChunk, None, None]:
    with closing(tokens):
        try:
            while True:
                yield from _chunks_of(reader.feed(next(tokens)))
        except StopIteration as end:
            deltas, reply = reader.finish(end.value)
    yield from _chunks_of(deltas)
    yield ChatChunk(tool_calls=reply.tool_calls, reply=reply)


def _chunks_of(deltas: Iterable[Delta]) -> Iterator[ChatChunk]:
    for delta in deltas:
        if isinstance(delta, TextDelta):
            yield ChatChunk(text=delta.text, logprobs=delta.logprobs)
        elif isinstance(delta, ReasoningDelta):
            yield ChatChunk(reasoning=delta.text)
