"""The counter-based randomness behind every draw. All back ends compute these same bits."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

SCRAMBLE_FIRST = 0x7FEB352D  # the multipliers of Chris Wellons' "lowbias32" integer hash
SCRAMBLE_SECOND = 0x846CA68B
UNIFORM_BITS = 23  # with half a step added, still exact in float32 and never 0 or 1

_COUNTER = struct.Struct("<3Q")
_BLANK_HASH = hashlib.blake2b(digest_size=8)  # copying one is quicker than making one


def noise_key(seed: int, choice: int, generated: int) -> int:
    """64 bits for the token that follows `generated` others in one choice of one request."""
    hashed = _BLANK_HASH.copy()
    hashed.update(_COUNTER.pack(seed % 2**64, choice, generated))
    return int.from_bytes(hashed.digest())


def _scramble(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits = (bits ^ (bits >> 16)) * np.uint32(SCRAMBLE_FIRST)
    bits = (bits ^ (bits >> 15)) * np.uint32(SCRAMBLE_SECOND)
    return bits ^ (bits >> np.uint32(16))


def gumbel_noise(key: int, vocabulary: int) -> NDArray[np.float64]:
    """Standard Gumbel noise for each token id."""
    high, low = map(np.uint32, divmod(key, 2**32))
    bits = _scramble(_scramble(np.arange(vocabulary, dtype=np.uint32) ^ low) + high)
    uniform = ((bits >> (32 - UNIFORM_BITS)) + 0.5) / 2**UNIFORM_BITS
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise
