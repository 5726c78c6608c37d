"""What a back end is told, and what it answers, when it picks one token from a row of logits.

In order, a back end reports log-probabilities of the row as it stands, applies `adjustments`
and `mask`, filters by top-k, top-p and min-p, and takes the token with the largest
`logit / temperature + noise`. That is an exact sample (the Gumbel-max trick), and since the
noise is a hash of `key` and the token's id, it depends on nothing else in the batch.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

ADJUSTMENT = np.dtype([("token", np.int32), ("penalty", np.float32), ("shift", np.float32)])
"""A token's logit becomes `(logit / penalty if logit > 0 else logit * penalty) + shift`."""

NO_TOKEN = -1
"""Drawn when the logits are not finite numbers."""


# What is made for every token is a `Struct`, which costs a fifth of a named tuple.
class Draw(Struct, frozen=True, gc=False):
    vocabulary: int
    """Only ids below this are drawn or reported: a model may have more rows than tokens."""
    temperature: float = 0.0
    """0 takes the largest logit, and the lowest id among equals."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0
    """64 bits that select the noise."""
    logprobs: int | None = None
    adjustments: NDArray[np.void] | None = None
    """At most one `ADJUSTMENT` for each token."""
    mask: NDArray[np.uint32] | None = None
    """Token t is allowed if bit t % 32 of word t // 32 is set. At least one is."""
    forced: int | None = None
    """Report on this token instead of drawing one."""


class Drawn(Struct, frozen=True, gc=False):
    token: int
    logprob: float | None = None
    alternatives: list[tuple[int, float]] | None = None
    """Ids with their log-probabilities: the likeliest first, the lowest id among equals."""
    vector: NDArray[np.float32] | None = None
    """An embedding model draws no token, and answers with the text's pooled rows."""
