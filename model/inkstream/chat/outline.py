"""The sections of an answer: reasoning, then text, then calls. Any of them may be missing.

The reader and the constraint both follow an answer with an `Outline`, so they always agree.
"""

from dataclasses import dataclass
from enum import Enum, auto

from inkstream.chat.cursor import Cursor, Emit, Parsing, discard
from inkstream.chat.markup import ReasoningMarkup
from inkstream.text.tokenizer import Tokenizer

_FIRST_SYMBOL = 0xD800  # lone surrogates, which decoding never gives


class Symbols:
    """One character for each added token of some markup.

    In the text that is parsed, such a token is its symbol. So the same letters written with other
    tokens stay text, and a special token counts though it has no text of its own.
    """

    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.raw.get_added_tokens_decoder()
        self._texts = {token: each.content for token, each in added.items()}
        used = [token for token, text in self._texts.items() if text.strip() and text in markup]
        used.sort(key=lambda token: -len(self._texts[token]))
        self.of_token = {token: chr(_FIRST_SYMBOL + rank) for rank, token in enumerate(used)}

    def spell(self, markup: str) -> str:
        for token, symbol in self.of_token.items():
            markup = markup.replace(self._texts[token], symbol)
        return markup

    def piece(self, token: int, silent: frozenset[int]) -> str:
        """A token's symbol or text. Markers are ASCII, so a part of a character need not wait."""
        return self.of_token.get(token) or ("" if token in silent else self._tokenizer.piece(token))

    def texts(self, silent: frozenset[int] = frozenset()) -> dict[int, str]:
        """A table for `str.translate` that turns symbols back into text."""
        return {
            ord(symbol): "" if token in silent else self._texts[token]
            for token, symbol in self.of_token.items()
        }


@dataclass(frozen=True)
class Layout:
    """What one turn's answer may hold. All markup is spelt with symbols."""

    reasoning: ReasoningMarkup | None = None
    reasoning_is_open: bool = False
    """Whether the prompt has opened it. If not, the model may."""
    call_openers: tuple[str, ...] = ()
    """Any of these begins the calls, at the start of the answer proper."""
    call_trigger: str | None = None
    """This begins them anywhere."""
    trim_space: bool = False
    """Whether to drop the space that a SentencePiece tokenizer puts before any text."""


class Section(Enum):
    OPENING = auto()  # reasoning may yet begin
    REASONING = auto()
    ANSWER = auto()  # one of the openers may yet come
    TEXT = auto()
    CALLS = auto()


class Outline:
    """`feed` it text, and it emits the reasoning and the text. The calls are left in `cursor`."""

    def __init__(
        self, layout: Layout, on_reasoning: Emit = discard, on_text: Emit = discard
    ) -> None:
        self.cursor = Cursor()
        self.section = Section.OPENING
        self._parser = self._parse(layout, on_reasoning, on_text)
        self.feed("")

    def feed(self, text: str, last: bool = False) -> None:
        self.cursor.pending += text
        self.cursor.closed = last
        next(self._parser, None)

    def _parse(self, layout: Layout, on_reasoning: Emit, on_text: Emit) -> Parsing[None]:
        cursor, markup = self.cursor, layout.reasoning
        if layout.trim_space and not layout.reasoning_is_open:
            yield from cursor.take(" ")
        if markup and (layout.reasoning_is_open or (yield from cursor.take(markup.open))):
            self.section = Section.REASONING
            if not layout.reasoning_is_open:
                yield from cursor.take(markup.label)
            yield from cursor.skip("\n")
            if not (yield from cursor.until(markup.close, on_reasoning, trim="\n")):
                return
            cursor.consume(len(markup.close))
            self.section = Section.ANSWER
            yield from cursor.skip("\n")
        self.section = Section.ANSWER
        if not (yield from cursor.sees(*layout.call_openers)):
            self.section = Section.TEXT
            if not (yield from cursor.until(layout.call_trigger, on_text, trim="\n")):
                return
        self.section = Section.CALLS
