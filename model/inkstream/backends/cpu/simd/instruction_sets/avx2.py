"""AVX2: `vpmaddwd` and `vpmaddubsw`, which LLVM does not reliably find by itself."""

from typing import Any

from inkstream.backends.cpu.simd.instruction_sets.portable import InstructionSet, by_register


def _dot_halves(builder: Any, left: Any, right: Any) -> Any:
    return by_register(builder, "llvm.x86.avx2.pmadd.wd", 2, 32, left, right)


def _dot_bytes(builder: Any, left: Any, right: Any) -> Any:
    return by_register(builder, "llvm.x86.avx2.pmadd.ub.sw", 2, 16, left, right)


def _look_up_bytes(builder: Any, table: Any, indices: Any) -> Any:
    return by_register(builder, "llvm.x86.avx2.pshuf.b", 2, 8, table, indices)


AVX2 = InstructionSet("AVX2", _dot_halves, _dot_bytes, _look_up_bytes)
