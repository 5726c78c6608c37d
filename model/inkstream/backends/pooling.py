"""From the rows that an embedding model's pass ends with, to one vector for each text.

It is little work, so the host does it for every back end. A text's rows are added in order.
"""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from inkstream.backends.interface import Step
from inkstream.sampling.draw import Drawn
from inkstream.spec import PoolingMode, PoolingSpec

Floats = NDArray[np.float32]


def _weighted_mean(rows: Floats) -> Floats:
    weights = np.arange(1, len(rows) + 1, dtype=np.float32)
    pooled: Floats = (rows * weights[:, None]).sum(axis=0) / weights.sum()
    return pooled


_MODES: dict[PoolingMode, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.sum(axis=0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(axis=0) / math.sqrt(len(rows)),
    "weightedmean": _weighted_mean,
}


def output_rows(pooling: PoolingSpec, step: Step) -> int:
    """How many rows the pass ends with."""
    return len(step.draws) if pooling.last_only else sum(len(span.tokens) for span in step.spans)


def pool(pooling: PoolingSpec, step: Step, rows: Floats) -> list[Drawn]:
    """The result of each draw. Unless only last rows are kept, each span is a whole text."""
    lengths = [1] * len(rows) if pooling.last_only else [len(span.tokens) for span in step.spans]
    texts = (rows[start:stop] for start, stop in pairwise([0, *accumulate(lengths)]))
    return [
        Drawn(0, vector=np.concatenate([_MODES[mode](text) for mode in pooling.modes]))
        for text in texts
    ]
