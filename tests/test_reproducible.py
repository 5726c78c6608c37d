"""The machine-independent mathematics is as accurate as the library's own."""

import math
from fractions import Fraction

import numpy as np
import pytest

from inkstream import reproducible


@pytest.mark.parametrize("reach", [1e-3, 10, 1e4, 1e8])
def test_cosines_and_sines(reach):
    angles = np.random.default_rng(0).uniform(-reach, reach, 10_000)
    expected = np.cos(angles), np.sin(angles)
    np.testing.assert_allclose(reproducible.cos_and_sin(angles), expected, atol=1e-15, rtol=0)


def test_logarithms_and_powers():
    for x in [1e-300, 0.05, 1.0, 3.7, 500.0]:
        ours = reproducible.log(x), reproducible.exp(-x), reproducible.power(x, -0.37)
        assert ours == pytest.approx((math.log(x), math.exp(-x), x**-0.37), rel=1e-15, abs=0)
    assert (reproducible.log(0.0), reproducible.exp(1e9)) == (-math.inf, math.inf)


@pytest.mark.parametrize("width", [1, 8, 128, 129])
def test_a_product_of_exact_factors_is_never_rounded(width):
    random = np.random.default_rng(width)
    rows = (random.uniform(0.5, 1, (4, width)) * [[1], [-1e-20], [1e9], [0]]).astype(np.float32)
    factor = reproducible.exact_factor(rows)
    np.testing.assert_allclose(factor, rows, rtol=2**-21)
    fractions = np.vectorize(Fraction)(factor)
    assert (factor @ factor.T).tolist() == (fractions @ fractions.T).tolist()
