"""The table of how each family of models writes its tool calls and its reasoning."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Notation:
    """How arguments are written, where that is not JSON. `{}` in `key` stands for the key."""

    open: str
    key: str
    separator: str
    close: str
    strings: Literal["python", "delimited", "bare"]
    delimiter: str = ""
    """What encloses a delimited string, or ends any value where strings are bare."""
    capitals: bool = True
    """Whether `True`, `False` and `None` may stand for JSON's words."""
    nests: tuple[str, ...] = ()
    """Which of "array" and "object" keep the notation inside. The others are JSON."""
    sorts_keys: bool = False


PYTHON = Notation("(", "{}=", ", ", ")", "python", nests=("array",))
XML = Notation("", "<parameter={}>\n", "", "", "bare", "\n</parameter>\n")
BRACES = Notation(
    "{", "{}:", ",", "}", "delimited", '<|"|>', False, ("array", "object"), sorts_keys=True
)


@dataclass(frozen=True)
class CallMarkup:
    """Calls are `open`, then each call with a `separator` between them, then `close`.

    A call is its name, `after_name`, and its arguments.
    """

    name: str
    trigger: str
    """The start of `open`. Once the model has written it, a call follows."""
    open: str
    after_name: str
    separator: str | None
    """None if a turn has room for one call only."""
    close: str
    notation: Notation | None = None
    """None is JSON."""
    anywhere: bool = True
    """False if only the start of an answer can be a call."""
    sign: str | None = None
    """Tells a template that lists tools but never writes a call itself."""
    result: str = "<tool_response>\n{}\n</tool_response>"
    """A tool's result in a user turn, for a template that does not write results."""

    @property
    def text(self) -> str:
        """All its fixed text, in which to look for added tokens."""
        delimiter = self.notation.delimiter if self.notation else ""
        return " ".join([self.open, self.after_name, self.separator or "", self.close, delimiter])

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Calls by name and arguments. A string argument is always written as JSON's."""
        written = [name + self.after_name + self._arguments(values) for name, values in calls]
        return self.open + (self.separator or "").join(written) + self.close

    def _arguments(self, values: dict[str, Any]) -> str:
        if (notation := self.notation) is None:
            return json.dumps(values, ensure_ascii=False)
        end = notation.delimiter if notation.strings == "bare" else ""
        members = [notation.key.format(key) + _python(value) + end for key, value in values.items()]
        return notation.open + notation.separator.join(members) + notation.close


def _python(value: object) -> str:
    plain = value is None or isinstance(value, bool)
    return repr(value) if plain else json.dumps(value, ensure_ascii=False)


TAGGED_JSON = CallMarkup(
    name="JSON in tags",
    trigger="<tool_call>",
    open='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    close="}\n</tool_call>",
    sign="<tool_call>",
)
CALL_MARKUPS = (
    TAGGED_JSON,
    CallMarkup(
        name="Llama 3",
        trigger='{"name"',
        open='{"name": "',
        after_name='", "parameters": ',
        separator=None,
        close="}",
        anywhere=False,
    ),
    CallMarkup(
        name="XML",
        trigger="<tool_call>",
        open="<tool_call>\n<function=",
        after_name=">\n",
        separator="</function>\n</tool_call>\n<tool_call>\n<function=",
        close="</function>\n</tool_call>",
        notation=XML,
    ),
    CallMarkup(
        name="LFM2",
        trigger="<|tool_call_start|>",
        open="<|tool_call_start|>[",
        after_name="",
        separator=", ",
        close="]<|tool_call_end|>",
        notation=PYTHON,
        sign="List of tools: ",
    ),
    CallMarkup(
        name="Gemma 4",
        trigger="<|tool_call>",
        open="<|tool_call>call:",
        after_name="",
        separator="<tool_call|><|tool_call>call:",
        close="<tool_call|>",
        notation=BRACES,
    ),
    CallMarkup(
        name="Ministral 3",
        trigger="[TOOL_CALLS]",
        open="[TOOL_CALLS]",
        after_name="[ARGS]",
        separator="[TOOL_CALLS]",
        close="",
    ),
)
GENERIC = replace(
    TAGGED_JSON,
    name="generic",
    open='<tool_call>[{"name": "',
    separator='}, {"name": "',
    close="}]</tool_call>",
    # SmolLM2 echoes tags, and without the request it often makes the same call again.
    result="The tool returned: {}\nNow answer me in plain text, unless another tool is needed.",
)
"""For every other template. Its calls have the form that SmolLM2 was trained on."""


@dataclass(frozen=True)
class ReasoningMarkup:
    open: str
    close: str
    label: str = ""
    """Follows `open`, and is no part of the reasoning."""


REASONING_MARKUPS = (
    ReasoningMarkup("<think>", "</think>"),
    ReasoningMarkup("<|channel>", "<channel|>", label="thought"),
    ReasoningMarkup("[THINK]", "[/THINK]"),
)
