"""Speculative decoding, with drafts looked up in a sequence's own past.

A step with few rows spends its time reading weights, so a few more rows cost little. Each draft
is computed as if it had been drawn, and kept only if the draw then agrees. A draw depends on
nothing but the tokens before it, so drafts change the speed and never the answer.
"""

from array import array
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from inkstream.engine.sequence import Sequence

SEARCHED_TOKENS = 2048
MATCH_LENGTHS = (4, 2, 1)


class NgramDrafter:
    """Shares out the rows that a decoding step has to spare, up to `cheap_rows` in all."""

    def __init__(self, cheap_rows: int, context: int) -> None:
        self._cheap_rows = cheap_rows
        self._context = context
        self._hints: WeakKeyDictionary[Sequence, dict[int, int]] = WeakKeyDictionary()

    def draft(self, batch: list[Sequence]) -> None:
        spare = self._cheap_rows - len(batch)
        for sequence in batch if spare > 0 else ():
            known = len(sequence.tokens)
            # A token is drawn after the drafts too. It must not end the sequence or slide it.
            room = min(sequence.limit - 2, self._context - 1) - known
            if sequence.draftable and sequence.target == known:
                most = min(-(-spare // len(batch)), room)
                sequence.drafts = lookup(sequence.tokens, self._hints.get(sequence, {}), most)
                spare -= len(sequence.drafts)

    def hint(self, sequence: Sequence, place: int, token: int) -> None:
        """Note a draw that followed a wrong draft.

        It had the right noise and nearly the right context, so it is often drawn again.
        """
        self._hints.setdefault(sequence, {})[place] = token


def lookup(tokens: list[int], hints: Mapping[int, int], most: int) -> list[int]:
    """Each draft is what followed the same tokens before, or else the hint for its place."""
    recent, drafts = array("i", tokens[-SEARCHED_TOKENS:]), []
    for place in range(len(tokens), len(tokens) + most):
        draft = _follower(recent)
        if draft is None and (draft := hints.get(place)) is None:
            break
        recent.append(draft)
        drafts.append(draft)
    return drafts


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
