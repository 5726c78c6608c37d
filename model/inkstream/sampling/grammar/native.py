"""The way into llguidance's Rust code, with limits on its stack, time and memory."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

T = TypeVar("T")

LONGEST_QUOTED_ERROR = 300
DEAD_END = "no token of this model can continue it"
TOO_AMBIGUOUS = (
    "a text can match it in too many ways at once. Use smaller counts, "
    "or repeat only parts that cannot run into each other"
)
STACK_BYTES = 256 << 20  # of address space: only what is used takes memory

# Fuel and items bound the work of one mask, and states the tables that the lexer builds as it goes.
_LIMITS = LLParserLimits(
    step_lexer_fuel=1_000_000,
    max_lexer_states=50_000,
    max_items_in_row=20_000,
    step_max_items=200_000,
    verbose_errors=False,
)
_stack_size = threading.Lock()


def on_large_stack(work: Callable[[], T]) -> T:
    """llguidance's compiler recurses along a grammar, and a full stack would kill the process."""
    with ThreadPoolExecutor(1, "inkstream-grammar") as thread:
        with _stack_size:
            usual = threading.stack_size(STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def compile_lark(lark: str, trie: LLTokenizer) -> LLMatcher:
    """A parser at the start of `lark`, or in error. Its copies share one lexer."""
    # Without forcing, every spelling of a valid text is allowed, and nothing is tokenized.
    source = f'%llguidance {{"no_forcing": true}}\n{lark}'
    return LLMatcher(trie, source, log_level=0, limits=_LIMITS)


def lexer_is_spent(origin: LLMatcher) -> bool:
    """Whether an unused parser's lexer is out of fuel or states, which stops all its copies.

    Only a mask reports that. To other calls it looks as if the text did not fit.
    """
    parser = origin.deep_copy()
    parser.compute_bitmask()
    return parser.is_error() and problem(parser) != DEAD_END


def problem(parser: LLMatcher) -> str:
    """A parser's error, without the lines that quote the grammar back."""
    if parser.get_error().startswith("lexer error"):
        return TOO_AMBIGUOUS
    lines = [line.strip() for line in parser.get_error().splitlines()]
    reasons = [line for line in lines if line.startswith("error:")] or lines
    reason = reasons[0].removeprefix("error: ").rpartition("): ")[2]
    if re.search(
        r"limits\.|fuel|Current row|Too many items|symbols\.len", reason
    ):  # advice that no request can follow
        return "it is too complex"
    return DEAD_END if reason == "NoExtensionBias" else reason[:LONGEST_QUOTED_ERROR]
