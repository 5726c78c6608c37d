"""A schema's `pattern` as a Lark terminal, and a search for it that never backtracks."""

import re
from functools import cache
from itertools import takewhile

from llguidance import LLTokenizer, regex_to_lark

from inkstream.sampling.grammar import native
from inkstream.sampling.grammar.regexes import Term, parse, written
from inkstream.sampling.grammar.schemas.nodes import SchemaError, quoted

LONGEST_TERMINAL = 65_536
MOST_ASSERTIONS = 100

_ANY_TEXT = "/(?s:.*)/"
_NO_TEXT = '("a" & "b")'
_ASSERTIONS = ("^", "$", r"\A", r"\z", "(?=", "(?!")
_POSIX_CLASS = r"\[:\^?[a-z]{4,6}:\]"
# What strict JavaScript has no use for keeps its meaning from Python or Rust, where schemas are
# written too: [^]], [[:alpha:]], {,3} and {1, 3}.
_JAVASCRIPT_PIECE = re.compile(
    rf"""\\[pPu]\{{[^{{}}]*\}} | \\.
    | \[ \^?+ (?: \] (?= (?: \\. | [^][\\] )*+ \[? \] ) )? (?: \\. | {_POSIX_CLASS} | [^]\\] )*+ \]
    | \{{ (?: \d+ (?: ,[ ]?\d* )? | ,\d+ ) \}} | \{{""",
    re.VERBOSE | re.DOTALL,
)


class Pattern:
    """SchemaError if it has a look-behind, a back-reference or the like."""

    def __init__(self, source: str) -> None:
        self._source = source
        try:
            regex = _JAVASCRIPT_PIECE.sub(_in_rust_syntax, source)
            flags = re.match(r"\(\?[isu]+\)|", regex)
            assert flags
            self._flags = flags[0]
            branches = parse(regex[flags.end() :])
            self.regex = self._flags + written(*branches)
            """The same pattern in Rust's syntax."""
            self._assertions = 0
            first, later = (self._either(branches, _ANY_TEXT, start) for start in (True, False))
        except ValueError as error:
            raise self._unusable(str(error)) from None
        if first == later:
            first = f"{_ANY_TEXT} {later}"
        elif later != _NO_TEXT:
            first = f"{first} | /(?s:.+)/ {later}"
        self.terminal = f"({first})"
        """Matches the whole of each text in which the pattern is found."""
        self._compile()

    def found_in(self, text: str) -> bool:
        tokens = [*b"<", *text.encode(), _byte_trie().eos_token]
        # A lexer that has done much is spent, and then a fresh one gets one more try.
        for _ in range(2):
            found = self._parser.deep_copy().validate_tokens(tokens) == len(tokens)
            if found or not native.lexer_is_spent(self._parser):
                return found
            self._compile()
        raise self._unusable(native.TOO_AMBIGUOUS)

    def _compile(self) -> None:
        # The bracket keeps the terminal from matching the empty text, which a lexer cannot do.
        self._parser = native.compile_lark(f'start: TEXT\nTEXT: "<" {self.terminal}', _byte_trie())
        if self._parser.is_error():
            raise self._unusable(native.problem(self._parser))
        self._parser.deep_copy().compute_bitmask()  # puts the lexer's limits in force

    def _either(self, branches: list[list[Term]], rest: str, at_start: bool | None) -> str:
        """Lark for any of `branches` and then `rest`. `at_start` is None where it is unknown."""
        options = [self._sequence(branch, rest, at_start) for branch in branches]
        options = [option for option in options if option != _NO_TEXT]
        if sum(map(len, options)) > LONGEST_TERMINAL:
            raise ValueError("it is too complex")
        return f"({' | '.join(options)})" if options else _NO_TEXT

    def _sequence(self, terms: list[Term], rest: str, at_start: bool | None) -> str:
        """A look-ahead is an intersection with all that follows it."""
        plain = list(takewhile(lambda term: not _asserts(term), terms))
        if plain:
            rest = self._sequence(terms[len(plain) :], rest, None)
            return f"/{regex_to_lark(self._flags + written(plain), use_ascii='dw')}/ {rest}"
        if not terms:
            return rest
        self._assertions += 1
        term = terms[0]
        if self._assertions > MOST_ASSERTIONS:
            raise ValueError("it has too many anchors and look-aheads")
        if term.most != 1 or term.text.startswith(("(?<=", "(?<!")):
            raise ValueError("it looks behind, or repeats an anchor or a look-ahead")
        rest = self._sequence(terms[1:], rest, at_start if term.text in _ASSERTIONS else None)
        if term.text in ("^", r"\A"):
            if at_start is None:
                raise ValueError("it has a ^ that is not at its start")
            result = rest if at_start else _NO_TEXT
        elif term.text in ("$", r"\z"):
            result = '""' if rest == _ANY_TEXT else f'("" & ({rest}))'
        elif term.text in _ASSERTIONS:
            ahead = self._either(term.branches, _ANY_TEXT, at_start)
            result = f"(({rest}) & {'~' if term.text == '(?!' else ''}{ahead})"
        elif re.fullmatch(r"\(\?[a-zA-Z-]+:", term.text):
            raise ValueError("it has an anchor or a look-ahead under a flag")
        else:
            result = self._either(term.branches, rest, at_start)
        return result if term.least else f"({result} | {rest})"

    def _unusable(self, why: str) -> SchemaError:
        return SchemaError(f"pattern {quoted(self._source)} is not supported: {why}")


def can_match(lark: str) -> bool:
    """Whether llguidance takes a small grammar, and finds some text in it."""
    parser = native.compile_lark(lark, _byte_trie())
    parser.compute_bitmask()
    return not parser.is_error()


@cache
def _byte_trie() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def _asserts(term: Term) -> bool:
    inner = (each for branch in term.branches for each in branch)
    return term.text in _ASSERTIONS or any(map(_asserts, inner))


def _in_rust_syntax(piece: re.Match[str]) -> str:
    """Escape what is plain in JavaScript and special in Rust, and the other way round."""
    text = piece[0]
    if text.startswith("["):
        special = rf"(?s)({_POSIX_CLASS})|\\.|[\[&~]"
        inside = re.sub(special, lambda m: m[1] or _escaped(m[0][-1], m[0]), text[1:])
        return {"[]": r"[^\s\S]", "[^]": r"[\s\S]"}.get(text, f"[{inside}")
    if len(text) <= 2:
        return _escaped(text[-1], text)
    return text.replace("{,", "{0,").replace(", ", ",")


def _escaped(character: str, written_as: str) -> str:
    return written_as if character.isalnum() else f"\\x{{{ord(character):x}}}"
