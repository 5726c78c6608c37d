"""Guesses at a sequence's next tokens, from its own past.

A step with few rows spends its time reading weights, so a few more rows cost little. Each guess
is computed as if it had been drawn, and kept only if the draw then agrees. A draw depends on
nothing but the tokens before it, so guessing changes the speed and never the answer.
"""

from array import array
from collections.abc import Mapping

SEARCHED_TOKENS = 2048
MATCH_LENGTHS = (4, 2, 1)


def guess_next(tokens: list[int], hints: Mapping[int, int], most: int) -> list[int]:
    """Each guess is what followed the same tokens before, or else the hint for its place.

    A hint was drawn after a wrong guess. It had the right noise and nearly the right context, so
    it is often drawn again.
    """
    recent, guesses = array("i", tokens[-SEARCHED_TOKENS:]), []
    for place in range(len(tokens), len(tokens) + most):
        guess = _follower(recent)
        if guess is None and (guess := hints.get(place)) is None:
            break
        recent.append(guess)
        guesses.append(guess)
    return guesses


def _follower(tokens: "array[int]") -> int | None:
    """What followed the latest of the longest runs that the tokens also end in."""
    history, size = tokens.tobytes(), tokens.itemsize
    for length in MATCH_LENGTHS:
        run, end = history[-length * size :], len(history) - size
        while (found := history.rfind(run, 0, end)) >= 0:
            if found % size == 0:
                return tokens[found // size + length]
            end = found + len(run) - 1  # those bytes straddle tokens
    return None
