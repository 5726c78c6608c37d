"""Elementary functions of vectors, accurate to about float32's last place. NaN stays NaN."""

import math

from inkstream.backends.cpu.simd.compiler import inlined
from inkstream.backends.cpu.simd.vectors import (
    Vector,
    bits_of,
    from_bits,
    lane_max,
    magnitude,
    multiply_add,
    rounded,
    splat,
    to_floats,
    to_integers,
    where,
)

MANTISSA_BITS = 23
LN2 = math.log(2)
LN2_HIGH = 355 / 512  # few enough bits that its multiples are exact
EXP_RANGE = 60.0  # beyond it lie denormal products, which some processors are slow on
SQRT_HALF_BITS = 0x3F3504F3
TANH_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@inlined
def exp(x: Vector) -> Vector:
    """0 below -EXP_RANGE, and level above EXP_RANGE."""
    bounded = where(x > EXP_RANGE, EXP_RANGE, where(x < -EXP_RANGE, -EXP_RANGE, x))
    twos = rounded(bounded * (1 / LN2))
    rest = multiply_add(twos, LN2_HIGH - LN2, multiply_add(twos, -LN2_HIGH, bounded))
    series = multiply_add(rest, 1 / 720, 1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, coefficient)
    power = from_bits((to_integers(twos) + 127) << MANTISSA_BITS)
    return where(x < -EXP_RANGE, 0.0, series * power)


@inlined
def log(x: Vector) -> Vector:
    """For positive, normal numbers. Near 1, the error stays small beside the result."""
    twos = (bits_of(x) + ((127 << MANTISSA_BITS) - SQRT_HALF_BITS) >> MANTISSA_BITS) - 127
    rest = from_bits(bits_of(x) - (twos << MANTISSA_BITS))  # from sqrt(1/2) to sqrt(2)
    ratio = (rest - 1.0) / (rest + 1.0)
    square = ratio * ratio
    series = multiply_add(square, 2 / 9, 2 / 7)
    for coefficient in (2 / 5, 2 / 3, 2.0):
        series = multiply_add(series, square, coefficient)
    return multiply_add(to_floats(twos), LN2, series * ratio)


@inlined
def scalar_log(x: float) -> float:
    """For kernels, in place of `math.log`, whose last bit differs between C libraries."""
    return lane_max(log(splat(x)))


@inlined
def tanh(x: Vector) -> Vector:
    """Near 0, the error is small beside 1 and not beside the result."""
    return 1.0 - 2.0 / (1.0 + exp(x + x))


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inlined
def softplus(x: Vector) -> Vector:
    """Far below 0, the error is small beside 1 and not beside the result."""
    return where(x < 0.0, 0.0, x) + log(1.0 + exp(0.0 - magnitude(x)))


@inlined
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@inlined
def tanh_gelu(x: Vector) -> Vector:
    return x / (1.0 + exp(x * multiply_add(x * x, -0.044715 * TANH_GELU_SLOPE, -TANH_GELU_SLOPE)))


@inlined
def exact_gelu(x: Vector) -> Vector:
    """With the normal distribution's tail from Abramowitz and Stegun, 26.2.19: within 1e-6."""
    size = magnitude(x)
    root = multiply_add(size, 0.0000053830, 0.0000488906)
    for coefficient in (0.0000380036, 0.0032776263, 0.0211410061, 0.0498673470, 1.0):
        root = multiply_add(root, size, coefficient)
    for _ in range(4):
        root = root * root  # far from 0 it overflows, and the tail is 0
    return multiply_add(size / root, -0.5, where(x < 0.0, 0.0, x))
