"""What `GenerateOptions` mean for one sequence: a `Draw` for each of its tokens."""

from array import array

import numpy as np
from numpy.typing import NDArray

from inkstream.errors import RequestError
from inkstream.options import GenerateOptions
from inkstream.sampling.constraint import Matcher
from inkstream.sampling.draw import ADJUSTMENT, Draw
from inkstream.sampling.noise import noise_key

GREEDY_BELOW = 0.001
FLAT_ABOVE = 1e30  # hotter is no flatter in float32, and would overflow it


class SamplingRules:
    """Call `draw` for each new token, and `accept` with the token that came of it."""

    def __init__(
        self,
        options: GenerateOptions,
        prompt: list[int],
        vocabulary: int,
        seed: int,
        choice: int,
        grammar: Matcher | None = None,
    ) -> None:
        self._options = options
        self._grammar = grammar
        self._vocabulary = vocabulary
        self._seed = seed
        self._choice = choice
        greedy = options.temperature < GREEDY_BELOW
        self._temperature = 0.0 if greedy else min(options.temperature, FLAT_ABOVE)
        penalised = bool(
            options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )
        self._adjustments = (
            _Adjustments(options, prompt, vocabulary) if penalised or options.logit_bias else None
        )
        self._history = array("i", prompt) if options.no_repeat_ngram_size else None
        self.needs_last_token = penalised or self._history is not None or grammar is not None
        """Whether a draw has to wait until the token before it has been accepted."""

    def draw(self, generated: int) -> Draw:
        """The draw for the token that follows `generated` new ones."""
        options = self._options
        return Draw(
            self._vocabulary,
            self._temperature,
            options.top_k if options.top_k < self._vocabulary else 0,
            options.top_p,
            options.min_p,
            noise_key(self._seed, self._choice, generated),
            options.logprobs,
            self._adjustments.table() if self._adjustments else None,
            self._mask(),
        )

    def accept(self, token: int) -> None:
        if self._adjustments and self.needs_last_token:
            self._adjustments.count(token)
        if self._history is not None:
            self._history.append(token)
        if self._grammar:
            self._grammar.accept(token)

    def _mask(self) -> NDArray[np.uint32] | None:
        mask = self._grammar.mask() if self._grammar else None
        if self._history is None:
            return mask
        size = self._options.no_repeat_ngram_size
        banned = _repeating_tokens(np.frombuffer(self._history, np.int32), size)
        if not banned.size:
            return mask
        allowed = np.zeros(-(-self._vocabulary // 32) * 32, np.bool_)
        allowed[: self._vocabulary] = True
        allowed[banned[banned < self._vocabulary]] = False
        words = np.packbits(allowed, bitorder="little").view(np.uint32)
        mask = words if mask is None else mask & words
        if not mask.any():
            raise RequestError(
                f"no_repeat_ngram_size {size} leaves no token to choose", "no_repeat_ngram_size"
            )
        return mask


def _repeating_tokens(history: NDArray[np.int32], size: int) -> NDArray[np.int32]:
    """The tokens that would complete a run of `size` tokens that `history` already holds."""
    ends = np.arange(size - 1, len(history))
    for back in range(1, size):
        if not ends.size:
            break
        ends = ends[history[ends - back] == history[-back]]
    return history[ends]


class _Adjustments:
    """The table of biases and penalties, kept up to date at constant cost per token."""

    def __init__(self, options: GenerateOptions, prompt: list[int], vocabulary: int) -> None:
        self._options = options
        self._bias = options.logit_bias or {}
        if self._bias and (largest := max(self._bias)) >= vocabulary:
            raise RequestError(
                f"logit_bias has token id {largest}, but ids end at {vocabulary - 1}", "logit_bias"
            )
        penalty = options.repetition_penalty
        seen = {token for token in prompt if token < vocabulary} if penalty != 1 else set()
        self._rows = {token: row for row, token in enumerate(seen | self._bias.keys())}
        self._counts: dict[int, int] = {}
        self._table = np.empty(
            min(vocabulary, len(self._rows) + options.max_new_tokens), ADJUSTMENT
        )
        self._table[: len(self._rows)] = [
            (token, penalty if token in seen else 1, self._bias.get(token, 0))
            for token in self._rows
        ]

    def table(self) -> NDArray[np.void]:
        return self._table[: len(self._rows)]

    def count(self, token: int) -> None:
        """Note that `token` was generated."""
        options = self._options
        count = self._counts[token] = self._counts.get(token, 0) + 1
        penalties = options.presence_penalty + options.frequency_penalty * count
        row = self._rows.setdefault(token, len(self._rows))
        self._table[row] = (token, options.repetition_penalty, self._bias.get(token, 0) - penalties)
