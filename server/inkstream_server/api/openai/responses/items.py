"""The items of a request's `input`, and the messages that they make."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from inkstream.chat.messages import only
from inkstream.errors import UnsupportedFieldError
from inkstream_server.api.bodies import Fields
from inkstream_server.api.translation import Replayed, TextOr

NOT_STORED = "is not supported, as nothing is stored. Send the whole conversation in input"
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class InputText(Replayed):
    text: str


Content = TextOr[Annotated[InputText, only("input", *_TEXT_TYPES)]]


class MessageItem(Replayed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Replayed):
    type: Literal["reasoning"]
    content: Content | None = None
    summary: Content | None = None


class CallItem(Replayed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Replayed):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Content


def _refuse_reference(item: object) -> object:
    """A reference may be a bare id."""
    if isinstance(item, dict):
        is_bare = "id" in item and not item.get("type") and "role" not in item
        if is_bare or item.get("type") == "item_reference":
            raise UnsupportedFieldError(f"item_reference {NOT_STORED}", "input")
    return item


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    only("input", "message", "reasoning", "function_call", "function_call_output"),
    BeforeValidator(_refuse_reference),
]


def messages_of(items: list[InputItem]) -> list[Fields]:
    """The items of one response, its reasoning, text and calls, become one message again."""
    messages: list[Fields] = []

    def assistant(without: str = "") -> Fields:
        if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                assistant(without="content")["content"] = _text(item.content)
            case MessageItem():
                messages.append({"role": item.role, "content": _text(item.content)})
            case ReasoningItem() if text := _text(item.content or item.summary or ""):
                messages.append({"role": "assistant", "reasoning_content": text})
            case CallItem():
                function = {"name": item.name, "arguments": item.arguments}
                calls = assistant().setdefault("tool_calls", [])
                calls.append({"id": item.call_id, "function": function})
            case ResultItem():
                content = _text(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
    return messages


def _text(content: Content) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
