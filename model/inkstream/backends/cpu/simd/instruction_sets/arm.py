"""64-bit Arm: `smlal` for halves, and `sdot` for bytes where there is the dot-product extension."""

from typing import Any

from inkstream.backends.cpu.simd.instruction_sets.portable import (
    PORTABLE,
    by_register,
    every_other,
    fenced,
)
from inkstream.backends.cpu.simd.vectors import LANES, shuffle


def _add_products(builder: Any, sums: Any, lefts: list[Any], right: Any) -> Any:
    """`lefts` meet the low and the high halves. LLVM joins `smull` and its addition as `smlal`."""
    for half, left in enumerate(lefts):
        operands = every_other(builder, right, half), left
        products = by_register(builder, "llvm.aarch64.neon.smull.v4i32", 4, 32, *operands)
        sums = fenced(builder, builder.add(sums, products))
    return sums


def _add_dot_halves(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    return _add_products(
        builder, sums, [every_other(builder, left, half) for half in (0, 1)], right
    )


def _add_dot_pair(builder: Any, sums: Any, pair: Any, right: Any) -> Any:
    """`smlal` can take one element of a register, so the pair need not be repeated."""
    lefts = [shuffle(builder, pair, pair, [half] * LANES) for half in (0, 1)]
    return _add_products(builder, sums, lefts, right)


def _look_up_bytes(builder: Any, table: Any, indices: Any) -> Any:
    return by_register(builder, "llvm.aarch64.neon.tbl1.v16i8", 4, 8, table, indices)


def _add_dot_quads(builder: Any, *vectors: Any) -> Any:
    return by_register(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, 32, *vectors)


NEON = PORTABLE._replace(
    name="NEON",
    look_up_bytes=_look_up_bytes,
    add_dot_halves=_add_dot_halves,
    add_dot_pair=_add_dot_pair,
)
NEON_DOT = NEON._replace(name="NEON dotprod", add_dot_quads=_add_dot_quads, signed_weights=True)
