"""The turns of a request's `messages`, and the messages that they make."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from inkstream.chat.messages import only
from inkstream.errors import RequestError
from inkstream_server.api.bodies import Fields, JsonObject
from inkstream_server.api.translation import Replayed, TextOr


class TextBlock(Replayed):
    type: Literal["text"]
    text: str


class ThinkingBlock(Replayed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Replayed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(Replayed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextOr[Annotated[TextBlock, only("messages", "text")]] | None = None
    is_error: bool | None = None


ContentBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    only("messages", "text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class Turn(Replayed):
    role: Literal["system", "user", "assistant"]
    content: TextOr[ContentBlock]


def messages_of(turns: list[Turn]) -> list[Fields]:
    """Turns of one role in a row count as one. Each result is a message, ahead of the text."""
    messages: list[Fields] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        texts = [text for turn in run if (text := text_of(turn.content))]
        thoughts, calls, results = [], [], []
        for block in (b for turn in run if isinstance(turn.content, list) for b in turn.content):
            match role, block:
                case "assistant", ThinkingBlock(thinking=thought):
                    thoughts.append(thought)
                case "assistant", ToolUseBlock(id=call_id, name=name, input=arguments):
                    function = {"name": name, "arguments": arguments}
                    calls.append({"id": call_id, "function": function})
                case "user", ToolResultBlock() as result:
                    results.append(_tool_message(result))
                case _ if block.type != "text":
                    problem = f"messages has a {block.type} block in a turn of the {role}"
                    raise RequestError(problem, "messages")
        messages += results
        if texts or not results:
            message = {"role": role, "content": "\n\n".join(texts), "tool_calls": calls}
            messages.append(message | {"reasoning_content": "".join(thoughts) or None})
    return messages


def text_of(content: str | Iterable[ContentBlock]) -> str:
    if isinstance(content, str):
        return content
    return "".join(block.text for block in content if isinstance(block, TextBlock))


def _tool_message(result: ToolResultBlock) -> Fields:
    """Templates have no mark for a failure, so the text says it."""
    content = "Error: " * bool(result.is_error) + text_of(result.content or "")
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
