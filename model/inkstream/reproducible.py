"""Mathematics whose results are the same bits on every machine.

IEEE 754 fixes the results of + - * / and the square root. It leaves open those of other functions
and the order of a matrix product's sums, which differ between libraries, and between the processors
that one library runs on. Whatever a CPU's tokens depend on uses the forms here instead.
"""

import math
from decimal import Context, Decimal
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Doubles: TypeAlias = NDArray[np.float64]

_DECIMAL = Context(prec=30, traps=[])
_QUARTER_TURN = (26_353_589 / 2**24, 1.5893254773528196e-08)
"""In two parts. The first has so few bits that its multiples are exact."""
_TAYLOR_TERMS = 9


@lru_cache(maxsize=4096)
def log(x: float) -> float:
    return float(_DECIMAL.ln(Decimal(x)))


def exp(x: float) -> float:
    return float(_DECIMAL.exp(Decimal(x)))


@lru_cache(maxsize=4096)
def power(base: float, exponent: float) -> float:
    return float(_DECIMAL.power(Decimal(base), Decimal(exponent)))


def cos_and_sin(angles: Doubles) -> tuple[Doubles, Doubles]:
    """Each within 1e-15, for angles of up to a hundred million."""
    quarters = np.rint(angles * (2 / math.pi))
    rest = angles - quarters * _QUARTER_TURN[0] - quarters * _QUARTER_TURN[1]
    square, cos, sin = rest * rest, np.zeros_like(rest), np.zeros_like(rest)
    for term in reversed(range(_TAYLOR_TERMS)):
        cos = 1 / math.factorial(2 * term) - cos * square
        sin = 1 / math.factorial(2 * term + 1) - sin * square
    sin *= rest
    quadrants, turned = quarters.astype(np.int64) & 3, [cos, -sin, -cos, sin]
    return np.choose(quadrants, turned), np.choose((quadrants + 3) & 3, turned)


def exact_factor(rows: NDArray[np.floating]) -> Doubles:
    """`rows`, each rounded so that its dot product with another such row is exact in float64.

    A matrix product of them is then the same in any order. Rows of up to 128 keep 23 bits.
    """
    bits = (53 - (rows.shape[1] - 1).bit_length()) // 2
    _, exponents = np.frexp(np.abs(rows).max(axis=1, keepdims=True, initial=0))
    units = np.ldexp(1.0, exponents - bits)
    rounded: Doubles = np.rint(rows / units) * units
    return rounded
