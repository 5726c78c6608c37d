"""What several kernels share."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

jit: Callable[[Callable[..., object]], Any] = triton.jit

INFINITY = tl.constexpr(float("inf"))
LARGEST_HALF = tl.constexpr(65504.0)


@jit
def await_turn(chained: tl.constexpr) -> None:
    """Every kernel begins here: a chained one starts before the one ahead of it has ended."""
    if chained:
        gdc_wait()
        gdc_launch_dependents()


@jit
def write(target: tl.tensor, values: tl.tensor, mask: tl.tensor, add: tl.constexpr) -> None:
    """Store float32 `values`, or `add` them to the target.

    What overflows float16 becomes NaN, which always reaches the logits. An infinity could vanish
    on the way, in a softmax or a ReLU, and leave a wrong answer that looks right.
    """
    if add:
        values += tl.load(target, mask)
    if target.dtype.element_ty == tl.float16:
        values = tl.where(tl.abs(values) <= LARGEST_HALF, values, float("nan"))
    tl.store(target, values, mask)


@jit
def normalized(
    values: tl.tensor,
    columns: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    width: tl.constexpr,
    centered: tl.constexpr,
    epsilon: tl.constexpr,
) -> tl.tensor:
    """A layer norm if `centered`, or an RMS norm, of rows of `values` that are 0 past `width`."""
    inside = columns < width
    gain = 1.0 if weight is None else tl.load(weight + columns, inside, 0.0)
    if centered:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + epsilon) * gain
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    return values
