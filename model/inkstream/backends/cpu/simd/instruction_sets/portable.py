"""What an instruction set provides, and a form of it in plain LLVM that runs anywhere."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from inkstream.backends.cpu.simd.pointers import call_llvm
from inkstream.backends.cpu.simd.vectors import LANES, shuffle

Emitter = Callable[..., Any]
"""Takes LLVM's builder and whole vectors, and returns a whole vector."""


class InstructionSet(NamedTuple):
    """`simd/pairs.py` says what each operation means. None is an instruction that the set lacks."""

    name: str
    dot_halves: Emitter
    dot_bytes: Emitter
    look_up_bytes: Emitter
    add_dot_halves: Emitter | None = None
    add_dot_pair: Emitter | None = None  # where it beats `add_dot_halves` with the pair repeated
    add_dot_quads: Emitter | None = None
    signed_weights: bool = False  # whether `add_dot_quads` takes both sides as signed
    registers: int = 8  # how many whole vectors they hold


def elements(builder: Any, vector: Any, bits: int) -> Any:
    """The same vector, as integers of so many bits."""
    return builder.bitcast(vector, ir.VectorType(ir.IntType(bits), 32 * LANES // bits))


def every_other(builder: Any, vector: Any, first: int) -> Any:
    return shuffle(builder, vector, vector, [*range(first, vector.type.count, 2)])


def fenced(builder: Any, sums: Any) -> Any:
    """Without the fence, LLVM regroups a tile's sums and runs out of registers."""
    bits = builder.bitcast(sums, ir.VectorType(ir.FloatType(), LANES))
    fence = call_llvm(builder, f"llvm.arithmetic.fence.v{LANES}f32", bits.type, bits)
    return builder.bitcast(fence, sums.type)


def by_register(builder: Any, name: str, registers: int, result_bits: int, *vectors: Any) -> Any:
    """Call an instruction on each of the so many `registers` that a vector takes."""
    result = ir.VectorType(ir.IntType(result_bits), 32 * LANES // result_bits // registers)

    def part(vector: Any, index: int) -> Any:
        count = vector.type.count // registers
        return shuffle(builder, vector, vector, [*range(index * count, (index + 1) * count)])

    parts = [
        call_llvm(builder, name, result, *(part(vector, index) for vector in vectors))
        for index in range(registers)
    ]
    while len(parts) > 1:
        lanes = [*range(2 * parts[0].type.count)]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, low, high, lanes) for low, high in pairs]
    return parts[0]


def _dot_neighbours(extend_left: str) -> Emitter:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        wide = ir.VectorType(ir.IntType(2 * left.type.element.width), left.type.count)
        terms = builder.mul(getattr(builder, extend_left)(left, wide), builder.sext(right, wide))
        return builder.add(every_other(builder, terms, 0), every_other(builder, terms, 1))

    return emit


def _look_up_bytes(builder: Any, table: Any, indices: Any) -> Any:
    """Four rounds of choices, each by one bit of the indices."""
    count = table.type.count
    choices = [shuffle(builder, table, table, [entry] * count) for entry in range(16)]
    for bit in range(4):
        shifted = builder.lshr(indices, ir.Constant(indices.type, [bit] * count))
        is_odd = builder.trunc(shifted, ir.VectorType(ir.IntType(1), count))
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [builder.select(is_odd, odd, even) for even, odd in pairs]
    return choices[0]


PORTABLE = InstructionSet(
    "portable", _dot_neighbours("sext"), _dot_neighbours("zext"), _look_up_bytes
)
