"""What a template understands, found by rendering small conversations with it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from inkstream.chat.markup import (
    CALL_MARKUPS,
    GENERIC,
    REASONING_MARKUPS,
    TAGGED_JSON,
    CallMarkup,
)
from inkstream.chat.template import ChatTemplate, Json
from inkstream.errors import RequestError
from inkstream.text.tokenizer import Tokenizer

_NAME, _ARGUMENTS, _ID = "probe_tool", {"probe_key": 7}, "probe0000"
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "integer", "description": "A number."}},
    "required": ["probe_key"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS},
}
_SYSTEM = {"role": "system", "content": "first-system"}
_USER = {"role": "user", "content": "A question."}
_ANSWER = {"role": "assistant", "content": "An answer."}
_TOOL_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_CALL: Json = {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "probe-result"}


class Dialect:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        written = [template.source]

        def render(*messages: Json, **variables: Any) -> str:
            """Nothing, if the template refuses."""
            with suppress(RequestError):
                variables["add_generation_prompt"] = True
                written.append(template.render(list(messages), variables))
                return written[-1]
            return ""

        render(_USER, _ANSWER, _USER)
        self.takes_system = "first-system" in render(_SYSTEM, _USER)
        twice = render(_SYSTEM, _SYSTEM | {"content": "second-system"}, _USER)
        self.takes_two_systems = "first-system" in twice and "second-system" in twice
        listing = render(_USER, tools=[_TOOL])
        history = render(_USER, _CALL, _RESULT, tools=[_TOOL])
        native = _native_markup(listing, history) if _NAME in listing else None
        if native:
            pair = _CALL | {"tool_calls": [_TOOL_CALL] * 2}
            native = _with_own_spacing(native, render(_USER, pair, tools=[_TOOL]))
        has_tag = tokenizer.raw.token_to_id(TAGGED_JSON.trigger) is not None
        self.calls = native or (TAGGED_JSON if has_tag else GENERIC)
        self.lists_tools = native is not None
        self.writes_calls = self.lists_tools and _writes(self.calls, history)
        self.writes_results = self.lists_tools and "probe-result" in history
        self.reasoning = next((m for m in REASONING_MARKUPS if m.close in template.source), None)
        reasoning = f"{self.reasoning.open} {self.reasoning.close}" if self.reasoning else ""
        self.reply_markup = f"{self.calls.text} {reasoning}"
        """The fixed text that an answer may hold."""
        self.markup = " ".join([*written, self.reply_markup, self.calls.result])
        """The fixed text that a prompt may hold."""


def _writes(markup: CallMarkup, history: str) -> bool:
    return markup.write([(_NAME, _ARGUMENTS)]) in history


def _native_markup(listing: str, history: str) -> CallMarkup | None:
    found = [markup for markup in CALL_MARKUPS if _writes(markup, history)]
    if history.count(_NAME) <= listing.count(_NAME):  # the template left the call out
        found += [markup for markup in CALL_MARKUPS if markup.sign and markup.sign in listing]
    return found[0] if found else None


def _with_own_spacing(markup: CallMarkup, two_calls: str) -> CallMarkup:
    """Templates of one family differ in the blank lines between calls."""
    separators = (markup.close + "\n" * lines + markup.open for lines in range(3))
    return next((replace(markup, separator=s) for s in separators if s in two_calls), markup)
