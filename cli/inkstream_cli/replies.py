"""Printing a reply as it comes."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

from inkstream_cli.terminal import remark, write

if TYPE_CHECKING:
    from inkstream import ChatChunk


def print_chunks(chunks: Iterable["ChatChunk"], as_tokens: bool = False) -> None:
    """Text and tool calls go to stdout, and reasoning to stderr."""
    reasoning = False
    for chunk in chunks:
        if chunk.reasoning:
            write(chunk.reasoning if reasoning else f"Thinking: {chunk.reasoning}", sys.stderr)
        elif reasoning:
            remark("\n")
        reasoning = bool(chunk.reasoning)
        if as_tokens:
            for token in chunk.logprobs:
                write(f"{json.dumps(asdict(token), default=list)}\n")
        else:
            write(chunk.text)
        if reply := chunk.reply:
            if not as_tokens and (reply.text or not reply.tool_calls):
                write("\n")
            for call in reply.tool_calls:
                write(f"{json.dumps(call.model_dump())}\n")
            if reply.finish_reason == "length":
                remark(f"The answer was cut off after {reply.usage.completion_tokens} tokens.")
