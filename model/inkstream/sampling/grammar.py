"""`json_schema` and `regex`: llguidance tells which tokens keep the output valid."""

import json
import threading
from copy import copy
from typing import Any, NoReturn, Self
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from inkstream.errors import RequestError
from inkstream.options import GenerateOptions
from inkstream.sampling.constraint import Constraint
from inkstream.text.tokenizer import Tokenizer

MAX_SCHEMA_CHARACTERS = 131_072
LONGEST_QUOTED_ERROR = 300
DEAD_END = "no token of this model can continue it"

# Free whitespace would let a small model fill its whole answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)

_tries: WeakKeyDictionary[Tokenizer, LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


def constraint_for(options: GenerateOptions, tokenizer: Tokenizer) -> Constraint | None:
    """The `json_schema` or `regex` of some options, compiled."""
    return Grammar(options, tokenizer) if options.constrained else None


class Grammar:
    """Compiling may take a while, and lets other threads run meanwhile."""

    def __init__(self, options: GenerateOptions, tokenizer: Tokenizer) -> None:
        if options.regex is None:
            self._param, rule = "json_schema", f"%json {_serialized(options.json_schema or {})}"
        else:
            self._param, rule = "regex", _regex_rule(options.regex)
        # Without forcing, every spelling of a valid text is allowed, and nothing is tokenized.
        source = f'%llguidance {{"no_forcing": true}}\nstart: {rule}'
        self._matcher = LLMatcher(token_trie(tokenizer), source, log_level=0, limits=_LIMITS)
        self._vocabulary = tokenizer.size
        self._unwanted = [tokenizer.size, *(tokenizer.end_tokens if options.ignore_eos else ())]
        self.mask()  # so that a grammar that cannot even start is refused now

    def start(self) -> Self:
        own = copy(self)
        own._matcher = self._matcher.deep_copy()
        return own

    @property
    def complete(self) -> bool:
        """Whether the output is valid and nothing more can follow it."""
        return self._matcher.is_stopped()

    def mask(self) -> NDArray[np.uint32]:
        """The tokens that may come next, as `Draw.mask` has them."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        self._check()
        for token in self._unwanted:
            words[token // 32] &= ~np.uint32(1 << token % 32)
        if not words.any():
            self._refuse(DEAD_END)
        return words[: -(-self._vocabulary // 32)]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            self._refuse(self._problem())

    def _refuse(self, problem: str) -> NoReturn:
        raise RequestError(f"{self._param} cannot be used: {problem}", self._param)

    def _problem(self) -> str:
        """llguidance's own words, without the lines that quote the grammar back."""
        lines = [line.strip() for line in self._matcher.get_error().splitlines()]
        reasons = [line for line in lines if line.startswith("error:")] or lines
        reason = reasons[0].removeprefix("error: ").rpartition("): ")[2]
        return DEAD_END if reason == "NoExtensionBias" else reason[:LONGEST_QUOTED_ERROR]


def token_trie(tokenizer: Tokenizer) -> LLTokenizer:
    """llguidance's index of a vocabulary, built on first use."""
    with _building:
        if tokenizer not in _tries:
            vocabulary = _Vocabulary(tokenizer)
            ends = [*tokenizer.end_tokens, vocabulary.eos_token_id]
            _tries[tokenizer] = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)
        return _tries[tokenizer]


class _Vocabulary:
    """The very bytes that the text stream shows, and a spare end token for models with none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.eos_token_id = tokenizer.size
        self.tokens = [*map(tokenizer.token_bytes, range(tokenizer.size)), b"<end>"]
        self.special_token_ids = [
            *{*tokenizer.special_tokens, *tokenizer.end_tokens, tokenizer.size}
        ]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing would tokenize


def _regex_rule(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it unremarked
        raise RequestError("regex cannot be used: it ends in a lone backslash", "regex")
    return f"/{regex_to_lark(regex, use_ascii='d')}/"  # \d is 0-9, not every script's digits


def _serialized(schema: dict[str, Any]) -> str:
    try:
        text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not plain JSON: {error}", "json_schema") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise RequestError(
            f"json_schema has more than the limit of {MAX_SCHEMA_CHARACTERS} characters",
            "json_schema",
        )
    return text
