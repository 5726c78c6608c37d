"""Holds an answer to its tools and its schema, and leaves reasoning and plain text free.

While the text is free there is no mask, and no grammar runs. The matcher only watches for a
marker, and starts a grammar there. A marker that is not one token is watched for without its
closing punctuation, which the grammar then writes: tokens such as `":` run across the end of a
marker, and a model writes worse when it is denied them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from inkstream.chat.outline import Layout, Outline, Section, Symbols
from inkstream.sampling.constraint import Constraint, Matcher
from inkstream.sampling.grammar import Grammar, GrammarMatcher
from inkstream.text.tokenizer import Tokenizer

Mask = NDArray[np.uint32]


def stem_of(marker: str, symbols: Symbols) -> str:
    """The part of a marker that is watched for."""
    return marker if symbols.spell(marker) != marker else marker.rstrip('|>]"')


def _mask_without(banned: Iterable[int], size: int) -> Mask:
    allowed = np.arange(-(-size // 32) * 32) < size
    allowed[list(banned)] = False
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def guards(stem: str, tokenizer: Tokenizer, banned: tuple[int, ...] = ()) -> dict[str, Mask]:
    """By how much of `stem` is written, a mask without `banned` and tokens that run past it."""
    data, found = b"", {}
    if stem.isascii():  # otherwise it is a symbol
        data = stem.encode()
    every = map(tokenizer.token_bytes, range(tokenizer.size if data else 0))
    near = {token: text for token, text in enumerate(every) if data[-1] in text[:-1]}
    always = [*banned, *(token for token, text in near.items() if data in text[:-1])]
    for length in range(len(stem)):
        rest = data[length:]
        past = [token for token, text in near.items() if text[:-1].startswith(rest)]
        if always or past:
            found[stem[:length]] = _mask_without([*always, *past], tokenizer.size)
    return found


@dataclass(frozen=True)
class Watch:
    """When `stem` is written in one of `sections`, `grammar` takes over."""

    sections: tuple[Section, ...]
    stem: str
    guards: Mapping[str, Mask]
    grammar: Constraint


@dataclass(frozen=True)
class TurnConstraint:
    """`opening` holds the answer from its first token, unless that opens the reasoning."""

    spell: Callable[[int], str]
    layout: Layout
    watch: Watch
    opening: Constraint | None = None

    def start(self) -> "TurnMatcher":
        return TurnMatcher(self)


class TurnMatcher:
    def __init__(self, constraint: TurnConstraint) -> None:
        self._constraint = constraint
        self._watch = constraint.watch
        self._outline = Outline(constraint.layout)
        self._grammar = constraint.opening.start() if constraint.opening else None
        self._settled = False  # whether the grammar holds the rest of the answer

    @property
    def complete(self) -> bool:
        return self._grammar is not None and self._grammar.complete

    def mask(self) -> Mask | None:
        if self._grammar:
            return self._grammar.mask()
        if self._outline.section not in self._watch.sections:
            return None
        return self._watch.guards.get(self._outline.cursor.pending.lstrip("\n"))

    def accept(self, token: int) -> None:
        outline, watch = self._outline, self._watch
        if not self._settled:
            text, watching = self._constraint.spell(token), outline.section in watch.sections
            outline.feed(text)
            if self._grammar is None:
                written = outline.cursor.pending.lstrip("\n")
                by_token = watching and text == watch.stem
                if by_token or (written == watch.stem and outline.section in watch.sections):
                    self._grammar, self._settled = watch.grammar.start(), True
                return
            if outline.section is Section.REASONING:
                self._grammar = None
            self._settled = outline.section not in (Section.OPENING, Section.REASONING)
        if self._grammar:
            self._grammar.accept(token)

    def fork(self) -> Matcher | None:
        return self._grammar.fork() if self._grammar else None


@dataclass(frozen=True)
class Either:
    """Allows what any of its grammars does.

    One grammar with alternatives would not do for a JSON answer that begins as a call does:
    llguidance's lexer is greedy, and would settle on the call.
    """

    grammars: list[Grammar]

    def start(self) -> Matcher:
        return _EitherMatcher([grammar.start() for grammar in self.grammars])


class _EitherMatcher:
    def __init__(self, matchers: list[GrammarMatcher]) -> None:
        self._matchers = matchers
        self._masks: list[Mask] = []

    @property
    def complete(self) -> bool:
        return any(matcher.complete for matcher in self._matchers)

    def mask(self) -> Mask:
        self._masks = [matcher.mask() for matcher in self._matchers]
        return reduce(np.bitwise_or, self._masks)

    def accept(self, token: int) -> None:
        pairs = zip(self._matchers, self._masks, strict=True)
        self._matchers = [each for each, mask in pairs if mask[token // 32] >> token % 32 & 1]
        for matcher in self._matchers:
            matcher.accept(token)

    def fork(self) -> Matcher:
        return _EitherMatcher([matcher.fork() for matcher in self._matchers])
