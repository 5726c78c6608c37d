"""A Lark grammar, compiled once, and the matchers that follow it."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from inkstream.errors import RequestError
from inkstream.sampling.grammar.vocabulary import token_trie
from inkstream.text.tokenizer import Tokenizer

LONGEST_QUOTED_ERROR = 300
DEAD_END = "no token of this model can continue it"

_LIMITS = LLParserLimits(verbose_errors=False)


class Grammar:
    """Compiling may take a while, and lets other threads run meanwhile. Errors name `param`.

    `check` is given the text of each finished answer, special tokens included, and may raise.
    """

    def __init__(
        self,
        lark: str,
        tokenizer: Tokenizer,
        param: str,
        *,
        check: Callable[[str], object] | None = None,
        ignore_eos: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.param = param
        self.check = check
        self.unwanted = [tokenizer.size, *(tokenizer.end_tokens if ignore_eos else ())]
        # Without forcing, every spelling of a valid text is allowed, and nothing is tokenized.
        source = f'%llguidance {{"no_forcing": true}}\n{lark}'
        self._parser = LLMatcher(token_trie(tokenizer), source, log_level=0, limits=_LIMITS)
        GrammarMatcher(self, self._parser).mask()  # refuses a grammar that cannot even start

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self, self._parser.deep_copy())


class GrammarMatcher:
    def __init__(self, grammar: Grammar, parser: LLMatcher) -> None:
        self._grammar = grammar
        self._parser = parser
        self._text = bytearray()

    @property
    def complete(self) -> bool:
        """Whether the output is valid and nothing more can follow it."""
        return self._parser.is_stopped()

    def mask(self) -> NDArray[np.uint32]:
        """The tokens that may come next, as `Draw.mask` has them."""
        words = np.frombuffer(self._parser.compute_bitmask(), np.uint32).copy()
        self._raise_error()
        for token in self._grammar.unwanted:
            words[token // 32] &= ~np.uint32(1 << token % 32)
        if not words.any():
            self._refuse(DEAD_END)
        return words[: -(-self._grammar.tokenizer.size // 32)]

    def accept(self, token: int) -> None:
        tokenizer, check = self._grammar.tokenizer, self._grammar.check
        self._parser.consume_token(token)
        self._raise_error()
        if token not in tokenizer.end_tokens:
            self._text += tokenizer.token_bytes(token)
        if check and self.complete:
            check(self._text.decode(errors="replace"))

    def accept_bytes(self, data: bytes) -> bool:
        """Note text that was drawn unmasked. False, with nothing noted, if it does not fit."""
        trie = token_trie(self._grammar.tokenizer)
        tokens = trie.greedy_tokenize(data.decode(errors="replace"))
        if trie.decode_bytes(tokens) != data or self._parser.validate_tokens(tokens) < len(tokens):
            return False
        for token in tokens:
            self.accept(token)
        return True

    def _raise_error(self) -> None:
        """Raise llguidance's own words, without the lines that quote the grammar back."""
        if not self._parser.is_error():
            return
        lines = [line.strip() for line in self._parser.get_error().splitlines()]
        reasons = [line for line in lines if line.startswith("error:")] or lines
        reason = reasons[0].removeprefix("error: ").rpartition("): ")[2]
        self._refuse(DEAD_END if reason == "NoExtensionBias" else reason[:LONGEST_QUOTED_ERROR])

    def _refuse(self, problem: str) -> NoReturn:
        param = self._grammar.param
        raise RequestError(f"{param} cannot be used: {problem}", param)
