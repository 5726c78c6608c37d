"""How long a step takes: counted from its shape, and corrected by the clock.

What a further row costs depends on the machine's memory, its caches, its cores and its neighbours.
So a Kalman filter follows the seconds that each part of the count takes: reading the exact weights,
reading the copy's, arithmetic, and attention. It works on logarithms, and expects the four to drift
together much more than apart.
"""

import math
from enum import IntEnum

import numpy as np

from inkstream.backends.cost import StepCost, WeightCost
from inkstream.backends.interface import Step


class Weights(IntEnum):
    EXACT = 0
    COPY = 1


ARITHMETIC, ATTENTION, PARTS = 2, 3, 4

FIRST_DOUBT = np.eye(PARTS) + 1
DRIFT = 0.006**2 * np.eye(PARTS) + 0.08**2
NOISE = 0.15**2
"""Variances: of the count, of the machine between two timings, and of one timing."""
LARGEST_DELAY = 0.4
"""As a logarithm. A step that was interrupted, or found its pages cold, says little."""
SPARE_QUERIES = 0.75
"""In rows. Attention works on whole tiles, so a span's first draft costs it more than the rest."""
STRIDE = 8
"""Learning takes 2% of a short step, so each size of step is timed once in this many steps."""
FORGETTING = 0.002
"""A part that is not being timed drifts back to its count, so that it is tried again."""


class Pace:
    def __init__(self, cost: StepCost, exact: WeightCost, copy: WeightCost | None) -> None:
        self._cost = cost
        self._formats = exact, copy or exact
        self._weights = cost.row + cost.draw
        self._logs, self._doubt = np.zeros(PARTS), FIRST_DOUBT
        self._seconds: list[float] = []  # of each part's unit, once a step has been timed
        self._span = self._row = 0.0
        self._steps = 0
        self._due: dict[tuple[Weights, int], int] = {}

    def set_batch(self, positions: list[int]) -> None:
        """Note what attention costs a span and a row, on average over these sequences."""
        self._span = sum(self._attention(each, 0) for each in positions) / len(positions)
        self._row = sum(self._attention(each, 1) for each in positions) / len(positions)
        self._row -= self._span

    def seconds(self, weights: Weights, spans: int, rows: int) -> float:
        """Of a decoding step of the batch."""
        attending = rows + SPARE_QUERIES * min(spans, rows - spans)
        reading, arithmetic, attention = self._parts(
            weights, rows * self._weights, spans * self._span + attending * self._row
        )
        return math.hypot(reading, arithmetic) + attention  # the first two overlap, in part

    def learn(self, weights: Weights, step: Step, seconds: float) -> None:
        cost, spans = self._cost, [(span.start, len(span.tokens)) for span in step.spans]
        all_rows = sum(rows for _, rows in spans)
        size = weights, all_rows.bit_length()
        self._steps += 1
        if self._steps < self._due.get(size, 0):
            return
        self._due[size] = self._steps + min(STRIDE, self._steps // STRIDE)
        reading, arithmetic, attention = self._parts(
            weights,
            all_rows * cost.row + len(step.draws) * cost.draw,
            sum(self._attention(start + rows // 2, rows) for start, rows in spans),
        )
        products = math.hypot(reading, arithmetic)
        error = math.log(max(seconds, 1e-6) / (products + attention))
        if self._seconds:
            shares = np.zeros(PARTS)
            shares[weights], shares[ARITHMETIC] = reading**2 / products, arithmetic**2 / products
            shares[ATTENTION] = attention
            shares /= products + attention
            covariance = (self._doubt + DRIFT) @ shares
            variance = covariance @ shares + NOISE
            self._logs += covariance * (min(error, LARGEST_DELAY) / variance)
            self._logs += FORGETTING * (self._logs.sum() / PARTS - self._logs)
            self._doubt = self._doubt + DRIFT - np.outer(covariance, covariance / variance)
        else:
            self._logs += error
        self._seconds = np.exp(self._logs).tolist()

    def _attention(self, position: int, rows: int) -> int:
        return self._cost.of_span(position, rows, 0) - rows * self._cost.row

    def _parts(
        self, weights: Weights, products: float, attention: float
    ) -> tuple[float, float, float]:
        own, seconds = self._formats[weights], self._seconds or [1.0] * PARTS
        return (
            seconds[weights] * own.read * self._weights,
            seconds[ARITHMETIC] * own.row * products,
            seconds[ATTENTION] * attention,
        )
