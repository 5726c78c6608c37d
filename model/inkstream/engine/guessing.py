"""Guesses at a sequence's next tokens, from what followed the same words earlier in it.

A step with few rows spends its time reading weights, so a few more rows cost little. Each guess
is computed as if it had been drawn, and kept only if the draw then agrees. A draw depends on
nothing but the tokens before it, so guessing changes the speed and never the answer.
"""

from array import array

SEARCHED_TOKENS = 2048
GUESSES_BY_MATCH = {4: 3, 2: 1}
"""The longer the run of tokens that has come again, the further it is trusted to go on."""


def guess_next(tokens: list[int]) -> list[int]:
    recent = array("i", tokens[-SEARCHED_TOKENS:])
    history, size = recent.tobytes(), recent.itemsize
    for length, count in GUESSES_BY_MATCH.items():
        if (found := history.rfind(history[-length * size :], 0, -size)) >= 0:
            following = recent[found // size + length :][:count].tolist()
            return (following * count)[:count]  # a short one is a loop, which may go round again
    return []
