"""What `GenerateOptions` mean: a `Draw` for each token of each sequence."""

from array import array
from collections.abc import Collection
from copy import copy

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inkstream.errors import RequestError
from inkstream.options import GenerateOptions
from inkstream.sampling.constraint import Constraint
from inkstream.sampling.draw import ADJUSTMENT, Draw
from inkstream.sampling.noise import noise_key

GREEDY_BELOW = 0.001
FLAT_ABOVE = 1e30  # hotter is no flatter in float32, and would overflow it


class SamplingRules:
    """What the sequences of one request have in common. It never changes."""

    def __init__(
        self,
        options: GenerateOptions,
        vocabulary: int,
        end_tokens: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        bias, stop_tokens = options.logit_bias or {}, options.stop_token_ids or ()
        for name, tokens in [("logit_bias", bias), ("stop_token_ids", stop_tokens)]:
            if (largest := max(tokens, default=0)) >= vocabulary:
                raise RequestError(
                    f"{name} has token id {largest}, but ids end at {vocabulary - 1}", name
                )
        self.options = options
        self.vocabulary = vocabulary
        self.constraint = constraint
        greedy = options.temperature < GREEDY_BELOW
        self.temperature = 0.0 if greedy else min(options.temperature, FLAT_ABOVE)
        self.top_k = options.top_k if options.top_k < vocabulary else 0
        # A pydantic model's fields are slow to read for every token.
        self.top_p, self.min_p, self.logprobs = options.top_p, options.min_p, options.logprobs
        self.min_new_tokens = options.min_new_tokens
        self.biases = np.array([(token, 1, shift) for token, shift in bias.items()], ADJUSTMENT)
        self.end_tokens = frozenset(() if options.ignore_eos else end_tokens)
        self.endings = self.end_tokens.union(stop_tokens)
        """Every token that ends an answer."""
        self.penalised = bool(
            options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )
        self.needs_last_token = bool(self.penalised or options.no_repeat_ngram_size or constraint)
        """Whether a draw has to wait until the token before it has been accepted."""


class Sampler:
    """One sequence's draws. Call `draw` for each new token, and `accept` with what came of it."""

    def __init__(self, rules: SamplingRules, prompt: list[int], seed: int, choice: int) -> None:
        self._rules = rules
        self._seed = seed
        self._choice = choice
        self._matcher = rules.constraint.start() if rules.constraint else None
        self._penalties = _Penalties(rules, prompt) if rules.penalised else None
        self._biases = rules.biases if len(rules.biases) else None
        self._history = array("i", prompt) if rules.options.no_repeat_ngram_size else None

    @property
    def complete(self) -> bool:
        """Whether a constraint is fulfilled, and allows nothing more."""
        return self._matcher is not None and self._matcher.complete

    def draw(self, generated: int) -> Draw:
        """The draw for the token that follows `generated` new ones."""
        rules = self._rules
        may_mask = rules.needs_last_token or generated < rules.min_new_tokens
        return Draw(
            rules.vocabulary,
            rules.temperature,
            rules.top_k,
            rules.top_p,
            rules.min_p,
            noise_key(self._seed, self._choice, generated),
            rules.logprobs,
            self._penalties.table() if self._penalties else self._biases,
            self._mask(generated) if may_mask else None,
        )

    def accept(self, token: int) -> None:
        if self._penalties:
            self._penalties.count(token)
        if self._history is not None:
            self._history.append(token)
        if self._matcher:
            self._matcher.accept(token)

    def fork(self) -> "Sampler":
        """One that can follow drafts, and leave this one as it is."""
        fork = copy(self)
        fork._matcher = self._matcher.fork() if self._matcher else None
        fork._penalties = self._penalties.fork() if self._penalties else None
        fork._history = copy(self._history)
        return fork

    def _mask(self, generated: int) -> NDArray[np.uint32] | None:
        options = self._rules.options
        mask = self._matcher.mask() if self._matcher else None
        if self._history is not None:
            size = options.no_repeat_ngram_size
            banned = _repeating_tokens(np.frombuffer(self._history, np.int32), size)
            if banned.size and not (mask := self._without(mask, banned)).any():
                raise RequestError(
                    f"no_repeat_ngram_size {size} leaves no token to choose", "no_repeat_ngram_size"
                )
        if generated < options.min_new_tokens:
            going_on = self._without(mask, list(self._rules.endings))
            return going_on if going_on.any() else mask  # a constraint may allow only an end
        return mask

    def _without(self, mask: NDArray[np.uint32] | None, tokens: ArrayLike) -> NDArray[np.uint32]:
        vocabulary, banned = self._rules.vocabulary, np.asarray(tokens, np.int32)
        allowed = np.zeros(-(-vocabulary // 32) * 32, np.bool_)
        allowed[:vocabulary] = True
        allowed[banned[banned < vocabulary]] = False
        words = np.packbits(allowed, bitorder="little").view(np.uint32)
        return words if mask is None else mask & words


def _repeating_tokens(history: NDArray[np.int32], size: int) -> NDArray[np.int32]:
    """The tokens that would complete a run of `size` tokens that `history` already holds."""
    ends = np.arange(size - 1, len(history))
    for back in range(1, size):
        if not ends.size:
            break
        ends = ends[history[ends - back] == history[-back]]
    return history[ends]


class _Penalties:
    """The table of biases and penalties, kept up to date at constant cost per token."""

    def __init__(self, rules: SamplingRules, prompt: list[int]) -> None:
        self._options = options = rules.options
        seen = np.array(prompt if options.repetition_penalty != 1 else (), np.int32)
        seen = seen[seen < rules.vocabulary]
        self._first_tokens = tokens = np.union1d(seen, rules.biases["token"])
        """Sorted. They have the first rows, and other tokens are added as they come."""
        self._size = len(tokens)
        capacity = min(rules.vocabulary, len(tokens) + options.max_new_tokens)
        self._table = np.empty(capacity, ADJUSTMENT)
        first = self.table()
        first["token"], first["penalty"], first["shift"] = tokens, 1, 0
        first["penalty"][tokens.searchsorted(seen)] = options.repetition_penalty
        first["shift"][tokens.searchsorted(rules.biases["token"])] = rules.biases["shift"]
        self._generated: dict[int, tuple[int, int]] = {}  # each token's row and count

    def table(self) -> NDArray[np.void]:
        return self._table[: self._size]

    def count(self, token: int) -> None:
        """Note that `token` was generated."""
        options = self._options
        row, count = self._generated.get(token) or (self._row_for(token), 0)
        self._generated[token] = row, count + 1
        penalties = options.presence_penalty + options.frequency_penalty * (count + 1)
        bias = (options.logit_bias or {}).get(token, 0)
        self._table[row] = (token, options.repetition_penalty, bias - penalties)

    def fork(self) -> "_Penalties":
        fork = copy(self)
        fork._table, fork._generated = self._table.copy(), self._generated.copy()
        return fork

    def _row_for(self, token: int) -> int:
        row = int(self._first_tokens.searchsorted(np.int32(token)))
        if row < len(self._first_tokens) and self._first_tokens[row] == token:
            return row
        self._size += 1
        return self._size - 1
