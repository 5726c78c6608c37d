"""Reads calls in any family's markup, and gives their arguments as JSON while they arrive.

A grammar has held the text to the markup, so nothing here has to refuse anything. A call that is
cut off is never resumed.
"""

import json
import re
from contextlib import suppress

from inkstream.chat.cursor import Cursor, Emit, Parsing, discard
from inkstream.chat.markup import Notation
from inkstream.chat.outline import Symbols
from inkstream.chat.shapes import AnyString, AsJson, Constant, Object, Shape
from inkstream.chat.toolset import Toolset

_NAME = re.compile(r"[\w.:/-]*")
_WORD = re.compile(r"[^\s,:=)\]}]*")
_UNESCAPED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_PUNCTUATION = {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": ", " ": "", "\n": ""}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class CallParser:
    """`on_name` is called as each call begins, and `on_arguments` with each piece of its JSON."""

    def __init__(
        self, cursor: Cursor, tools: Toolset, symbols: Symbols, on_name: Emit, on_arguments: Emit
    ) -> None:
        self.between_calls = False
        """Whether the last call that began is whole."""
        self._cursor = cursor
        self._tools = tools
        self._spell = symbols.spell
        self._texts = symbols.texts()
        self._on_name = on_name
        self._emit = on_arguments
        notation = tools.markup.notation
        self._delimiter = symbols.spell(notation.delimiter) if notation else ""

    def parse(self) -> Parsing[None]:
        cursor, markup = self._cursor, self._tools.markup
        before: str | None = self._spell(markup.open)
        while before:
            yield from self._through(before, discard)
            self.between_calls = False
            name = yield from self._span(_NAME)
            self._on_name(name)
            yield from cursor.take(self._spell(markup.after_name))
            yield from self._arguments(self._tools.shapes[name], markup.notation)
            self.between_calls = True
            before = markup.separator and self._spell(markup.separator)

    def _arguments(self, shape: Object | None, notation: Notation | None) -> Parsing[None]:
        if shape and notation and notation.strings == "bare":
            yield from self._bare_members(shape, notation)
            return
        if not shape:
            yield from self._cursor.take("(")
        yield from self._bracketed()

    def _bracketed(self) -> Parsing[None]:
        """JSON, Python and Gemma's braces differ only in their punctuation, words and strings."""
        cursor, depth = self._cursor, 0
        while True:
            character = yield from cursor.peek()
            if character in _UNESCAPED:
                yield from self._escaped_string(cursor.consume(1))
            elif self._delimiter.startswith(character):
                yield from cursor.take(self._delimiter)
                yield from self._delimited_string()
            elif character in _PUNCTUATION or character in "[]{}":
                self._emit(_PUNCTUATION.get(cursor.consume(1), character))
                depth += (character in "([{") - (character in ")]}")
                if not depth:
                    return
            else:
                word = cursor.consume(1) + (yield from self._span(_WORD))
                is_key = (yield from cursor.peek()) in ":="
                self._emit(_quoted(word) if is_key else _PYTHON_WORDS.get(word, word))

    def _escaped_string(self, quote: str) -> Parsing[None]:
        cursor = self._cursor
        self._emit('"')
        while True:
            yield from cursor.span(_UNESCAPED[quote], self._characters)
            character = cursor.consume(1)
            following = yield from cursor.peek()
            if character == "\\" and quote == '"':
                self._emit(character + cursor.consume(1))
            elif character == "\\" and following in _PYTHON_ESCAPES:
                self._characters(_PYTHON_ESCAPES[cursor.consume(1)])
            elif character == '"' or (character == "'" and following in ",:)]}"):
                self._emit('"')
                return
            else:  # a template writes an apostrophe or a backslash as it is
                self._characters(character)

    def _delimited_string(self) -> Parsing[None]:
        self._emit('"')
        yield from self._through(self._delimiter, self._characters)
        self._emit('"')

    def _bare_members(self, shape: Object, notation: Notation) -> Parsing[None]:
        before_key, after_key = map(self._spell, notation.key.split("{}"))
        separator = ""
        self._emit("{")
        while (yield from self._cursor.take(before_key)):
            key = yield from self._text_through(after_key)
            self._emit(f"{separator}{_quoted(key)}: ")
            separator = ", "
            if shape.members[key] == [AnyString()]:
                yield from self._delimited_string()
            else:
                text = yield from self._text_through(self._delimiter)
                self._emit(_bare_value(text, shape.members[key]))
        self._emit("}")

    def _characters(self, text: str) -> None:
        self._emit(_quoted(text.translate(self._texts))[1:-1])

    def _span(self, pattern: re.Pattern[str]) -> Parsing[str]:
        pieces: list[str] = []
        yield from self._cursor.span(pattern, pieces.append)
        return "".join(pieces)

    def _through(self, mark: str, emit: Emit) -> Parsing[None]:
        yield from self._cursor.until(mark, emit)
        self._cursor.consume(len(mark))

    def _text_through(self, mark: str) -> Parsing[str]:
        pieces: list[str] = []
        yield from self._through(mark, pieces.append)
        return "".join(pieces).translate(self._texts)


def _bare_value(text: str, shape: Shape) -> str:
    """JSON for a value that has no quotes to tell a string by, so that its schema has to."""
    written = _PYTHON_WORDS.get(text, text)
    with suppress(ValueError, RecursionError):
        value = json.loads(written)
        schemas = [form.schema for form in shape if isinstance(form, AsJson)]
        fits = any(isinstance(value, str) or each.get("type") != "string" for each in schemas)
        is_constant = (value is None or isinstance(value, bool)) and Constant(value) in shape
        if (fits or is_constant) and Constant(text) not in shape:
            return written
    return _quoted(text)
