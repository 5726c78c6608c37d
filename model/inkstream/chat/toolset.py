"""The tools on offer: the grammar that holds a call to them, and the check of a finished call."""

import json
import re
import time

from inkstream.chat.markup import CallMarkup, Notation
from inkstream.chat.messages import Function
from inkstream.chat.shapes import AnyString, Array, AsJson, Constant, Object, Shape, arguments_shape
from inkstream.chat.template import Json
from inkstream.errors import RequestError
from inkstream.sampling.grammar import Schema, literal
from inkstream.text.tokenizer import Tokenizer

MAX_CALLS = 16
"""In one turn. A small model may otherwise repeat a call until its context is full."""
MAX_SECONDS = 4
"""Of CPU time for all schemas, each of which has a limit of its own."""

_ANY_TEXT = "/(?s:.*)/"
# LFM2.5's template escapes nothing, so the model has learnt to write "it's" and line breaks raw.
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x08\x0b-\x1f]|\\[ -~]|'[A-Za-z0-9 ])*'/"""


def _parameters(function: Function) -> Json:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {function.name!r} must be an object", "tools")
    return schema


class Toolset:
    """`rules` is Lark that defines `calls`: everything after the markup's `open`."""

    def __init__(
        self,
        functions: list[Function],
        parallel: bool,
        markup: CallMarkup,
        tokenizer: Tokenizer,
    ) -> None:
        self.markup = markup
        self.schemas: dict[str, Schema] = {}
        self.shapes: dict[str, Object | None] = {}
        writer, options = _Rules(tokenizer), []
        after_name = literal(markup.after_name, tokenizer)
        for function in functions:
            name, parameters = function.name, _parameters(function)
            try:
                schema = self.schemas[name] = writer.schema(parameters)
                shape = self.shapes[name] = arguments_shape(parameters, markup.notation)
                arguments = writer.arguments(schema, shape, markup.notation)
            except RequestError as error:
                raise RequestError(f"in the tool {name!r}, {error}", "tools") from None
            options.append(f"{_text(name)} {after_name} {arguments}")
        call = calls = writer.rule(" | ".join(options))
        if parallel and markup.separator:
            calls += f" ({literal(markup.separator, tokenizer)} {call}){{0,{MAX_CALLS - 1}}}"
        self.rules = f"calls: {calls} {literal(markup.close, tokenizer)}\n{writer.text()}"


def _text(text: str) -> str:
    """Lark for plain text, which may be empty."""
    return json.dumps(text, ensure_ascii=False) if text else ""


class _Rules:
    """Collects Lark rules. Each method gives an expression for use in another rule."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._terminals: dict[str, str] = {}
        self._deadline = time.thread_time() + MAX_SECONDS

    def schema(self, schema: Json) -> Schema:
        if time.thread_time() > self._deadline:
            raise RequestError(f"the schemas so far took over {MAX_SECONDS} s to prepare", "tools")
        return Schema(schema, "tools")

    def text(self) -> str:
        rules = {name + tag: body for (body, tag), name in self._names.items()}
        return "\n".join(f"{name}: {body}" for name, body in (rules | self._terminals).items())

    def rule(self, body: str, tag: str = "") -> str:
        return self._names.setdefault((body.strip() or '""', tag), f"r{len(self._names)}")

    def arguments(self, schema: Schema, shape: Object | None, notation: Notation | None) -> str:
        if notation and shape:
            return self._object(shape, notation)
        whole = self.rule(schema.rule)
        return f'"(" {whole} ")"' if notation and notation.open == "(" else whole

    def _object(self, shape: Object, notation: Notation) -> str:
        """Members come in order, and those that are not required may be left out."""
        first = later = ""  # the remaining members, when none has been written and when one has
        for key, value in reversed(shape.members.items()):
            member = self.rule(f"{_text(notation.key.format(key))} {self._value(value, notation)}")
            separated = f"{_text(notation.separator)} {member}"
            if key in shape.required:
                first = self.rule(f"{member} {later}")
                later = self.rule(f"{separated} {later}")
            else:
                first = self.rule(f"{member} {later} | {first}" if first else f"{member}?")
                later = self.rule(f"({separated})? {later}")
        return f"{_text(notation.open)} {first} {_text(notation.close)}"

    def _value(self, shape: Shape, notation: Notation) -> str:
        bare = notation.strings == "bare"
        if bare and AnyString() in shape:
            return self._text_ending_in(notation.delimiter)
        options = []
        for form in shape:
            match form:
                case AnyString() if notation.strings == "python":
                    options += [_SINGLE_QUOTED, self.rule(self.schema({"type": "string"}).rule)]
                case AnyString():
                    opening = literal(notation.delimiter, self._tokenizer)
                    options.append(f"{opening} {self._text_ending_in(notation.delimiter)}")
                case Constant(value):
                    options += self._constant(value, notation)
                case AsJson(schema):
                    options.append(self.rule(self.schema(schema).rule))
                case Array(item):
                    each = self._value(item, notation)
                    options.append(f'"[" ({each} ({_text(notation.separator)} {each})*)? "]"')
                case Object():
                    options.append(self._object(form, notation))
        value = self.rule(" | ".join(option or '""' for option in options))
        return f"{value} {literal(notation.delimiter, self._tokenizer)}" if bare else value

    def _constant(self, value: object, notation: Notation) -> list[str]:
        if not isinstance(value, str):
            return [_text(json.dumps(value)), *([_text(repr(value))] * notation.capitals)]
        if notation.strings == "python":
            return [_text(f'"{value}"'), _text(f"'{value}'")]
        if notation.strings == "bare":
            return [_text(value)]
        delimiter = literal(notation.delimiter, self._tokenizer)
        return [f"{delimiter} {_text(value)} {delimiter}"]

    def _text_ending_in(self, end: str) -> str:
        """Any text up to the first `end`, and that `end`."""
        ending = literal(end, self._tokenizer)
        if not re.fullmatch(r"<\[\d+\]>", ending):
            return self.rule(f"{_ANY_TEXT} {_text(end)}", "[lazy]")
        self._terminals["UNDELIMITED"] = f"{_ANY_TEXT} & ~({_ANY_TEXT} {_text(end)} {_ANY_TEXT})"
        return f"UNDELIMITED {ending}"
