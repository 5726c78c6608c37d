"""How long a decoding step takes: counted from its shape, and corrected by the clock.

What a further row costs depends on the machine's memory, its caches, its cores and its neighbours.
So three factors correct the count. One for all steps follows the machine quickly, and slower ones
follow each set of weights, and each number of rows on it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

from inkstream.backends.cost import StepCost, WeightCost

RATES = (0.25, 0.06, 0.03)
"""The share of an error that each of the three factors takes up."""
LARGEST_ERROR = 0.25
"""As a logarithm. A step that was interrupted says little about the next."""
FORGETTING = 0.002


class Pace:
    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._weights = cost.row + cost.draw
        self._span = self._row = 0.0  # the cost of attention, on average over the batch
        self._corrections: defaultdict[Hashable, float] = defaultdict(float)  # logarithms
        self._timed = False

    def set_batch(self, positions: list[int]) -> None:
        of_span, count = self._cost.of_span, len(positions)
        self._span = sum(of_span(position, 0, 0) for position in positions) / count
        first_row = sum(of_span(position, 1, 1) for position in positions) / count
        self._row = first_row - self._span - self._weights

    def seconds(self, weights: WeightCost, spans: int, rows: int) -> float:
        # Reading and arithmetic overlap, though not perfectly.
        products = self._weights * math.hypot(weights.read, weights.row * rows)
        corrections = self._corrections
        correction = corrections[None] + corrections[weights] + corrections[weights, _size(rows)]
        return (products + spans * self._span + rows * self._row) * math.exp(correction)

    def learn(self, weights: WeightCost, spans: int, rows: int, seconds: float) -> None:
        error = math.log(max(seconds, 1e-6) / self.seconds(weights, spans, rows))
        if not self._timed:
            self._corrections[None], self._timed = error, True
            return
        if abs(error) > LARGEST_ERROR:  # if it lasts, it is the machine that has changed
            self._corrections[None] += math.copysign(LARGEST_ERROR, error) * RATES[0]
            error = math.copysign(LARGEST_ERROR, error)
        for key, rate in zip((None, weights, (weights, _size(rows))), RATES, strict=True):
            self._corrections[key] += rate * error

    def forget(self, weights: WeightCost) -> None:
        """Drift back to the count, so that weights that have been given up are tried again."""
        self._corrections[weights] *= 1 - FORGETTING


def _size(rows: int) -> int:
    """Steps of one size are corrected alike: 1 row, 2, up to 4, up to 8 and so on."""
    return (rows - 1).bit_length()
