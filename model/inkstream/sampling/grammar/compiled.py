"""A Lark grammar, compiled once, and the matchers that follow it."""

import math
import random
import threading
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from time import thread_time
from typing import NoReturn, TypeVar

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from inkstream.errors import RequestError
from inkstream.sampling.grammar import distinct, native
from inkstream.sampling.grammar.vocabulary import token_trie
from inkstream.text.tokenizer import Tokenizer

T = TypeVar("T")

MAX_GRAMMAR_CHARACTERS = 1 << 20  # what the large stack is sure to hold

# A lexer keeps all that it works out, and does not tell its size. The time that it has spent on
# slow masks stands in for that: a mask that only reads its tables is quick.
SLOW_MASK_SECONDS_PER_TOKEN = 20e-9  # of the vocabulary
LEXER_LIFETIME_SECONDS = 0.2

REHEARSED_TOKENS = 128
REHEARSAL_SECONDS = 1.0


class Grammar:
    """Compiling may take a while, and lets other threads run meanwhile. Errors name `param`.

    `check` is given the text of each finished answer, special tokens included, and may raise.
    All matchers share one lexer, which is replaced when it has grown large.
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
        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            self.refuse(f"its grammar has more than {MAX_GRAMMAR_CHARACTERS} characters")
        self.check = check
        self.unwanted = [tokenizer.size, *(tokenizer.end_tokens if ignore_eos else ())]
        self.repeats = distinct.Repeats(tokenizer) if distinct.CAPTURE in lark else None
        self._compile = partial(native.compile_lark, lark, token_trie(tokenizer))
        self._slow_seconds = 0.0
        self.renew()
        if self.origin.is_error():
            self.refuse(native.problem(self.origin))
        self.start().mask()  # refuses a grammar that cannot even start

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self)

    def rehearse(self, tokens: int) -> None:
        """Follow random tokens, to refuse now what would prove too ambiguous in mid-answer."""
        matcher, choose = self.start(), random.Random(0).choice
        deadline = thread_time() + REHEARSAL_SECONDS
        for _ in range(min(tokens, REHEARSED_TOKENS)):
            if matcher.complete or thread_time() > deadline:
                break
            allowed = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")
            allowed[list(self.tokenizer.end_tokens)] = 0
            if not allowed.any():
                break
            matcher.accept(int(choose(np.flatnonzero(allowed).data)))
        self.renew()  # a request may wait in the queue, and should be small there

    def renew(self) -> None:
        self.origin = native.on_large_stack(self._compile)
        """A parser at the start of the grammar, on the newest lexer."""
        self._slow_seconds = 0.0

    def note_mask(self, seconds: float) -> None:
        if seconds > SLOW_MASK_SECONDS_PER_TOKEN * max(self.tokenizer.size, 10_000):
            self._slow_seconds += seconds
            if self._slow_seconds > LEXER_LIFETIME_SECONDS:
                self._slow_seconds = -math.inf  # until the new one is there
                threading.Thread(target=self.renew, name="inkstream-grammar").start()

    def refuse(self, problem: str) -> NoReturn:
        raise RequestError(f"{self.param} cannot be used: {problem}", self.param)


class GrammarMatcher:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._origin = grammar.origin
        self._parser = self._origin.deep_copy()
        self._tokens: list[int] = []
        self._text = bytearray()

    @property
    def complete(self) -> bool:
        """Whether the output is valid and nothing more can follow it."""
        return self._parser.is_stopped()

    def mask(self) -> NDArray[np.uint32]:
        """The tokens that may come next, as `Draw.mask` has them."""
        grammar = self._grammar
        started = thread_time()
        words = np.frombuffer(self._step(LLMatcher.compute_bitmask), np.uint32)
        grammar.note_mask(thread_time() - started)
        words = _without(words, grammar.unwanted)
        if not words.any():
            grammar.refuse(native.DEAD_END)
        if grammar.repeats and (items := self._parser.get_capture(distinct.CAPTURE)):
            fresh = _without(words, grammar.repeats.tokens(self._text, items))
            words = fresh if fresh.any() else words  # the check will name the keyword
        return words[: -(-grammar.tokenizer.size // 32)]

    def accept(self, token: int) -> None:
        tokenizer, check = self._grammar.tokenizer, self._grammar.check
        self._step(lambda parser: parser.consume_token(token))
        self._tokens.append(token)
        if token not in tokenizer.end_tokens:
            self._text += tokenizer.token_bytes(token)
        if check and self.complete:
            check(self._text.decode(errors="replace"))

    def fork(self) -> "GrammarMatcher":
        fork = copy(self)
        fork._parser = self._parser.deep_copy()
        fork._tokens, fork._text = self._tokens.copy(), self._text.copy()
        return fork

    def accept_bytes(self, data: bytes) -> bool:
        """Note text that was drawn unmasked. False, with nothing noted, if it does not fit."""
        trie = token_trie(self._grammar.tokenizer)
        tokens = trie.greedy_tokenize(data.decode(errors="replace"))
        fits = self._step(lambda parser: parser.validate_tokens(tokens) == len(tokens))
        if not fits or trie.decode_bytes(tokens) != data:
            return False
        for token in tokens:
            self.accept(token)
        return True

    def _step(self, step: Callable[[LLMatcher], T], again: bool = False) -> T:
        """Take a step on the newest lexer, and again on a fresh one if that one is spent.

        The step's result is false if it did not succeed.
        """
        grammar = self._grammar
        if self._origin is not grammar.origin:
            self._origin = grammar.origin
            self._parser = self._origin.deep_copy()
            self._parser.consume_tokens(self._tokens)
        result = step(self._parser)
        failed = self._parser.is_error()
        if (failed or not result) and native.lexer_is_spent(self._origin):
            grammar.renew()
            if again:
                grammar.refuse(native.TOO_AMBIGUOUS)
            return self._step(step, again=True)
        if failed:
            grammar.refuse(native.problem(self._parser))
        return result


def _without(words: NDArray[np.uint32], tokens: Iterable[int]) -> NDArray[np.uint32]:
    words = words.copy()
    for token in tokens:
        words[token // 32] &= ~np.uint32(1 << token % 32)
    return words
