"""AVX-512: AVX2's instructions, on 32 registers that each hold a whole vector."""

from typing import Any

from inkstream.backends.cpu.simd.instruction_sets.portable import InstructionSet, by_register


def _dot_halves(builder: Any, left: Any, right: Any) -> Any:
    return by_register(builder, "llvm.x86.avx512.pmaddw.d.512", 1, 32, left, right)


def _dot_bytes(builder: Any, left: Any, right: Any) -> Any:
    return by_register(builder, "llvm.x86.avx512.pmaddubs.w.512", 1, 16, left, right)


def _look_up_bytes(builder: Any, table: Any, indices: Any) -> Any:
    return by_register(builder, "llvm.x86.avx512.pshuf.b.512", 1, 8, table, indices)


AVX512 = InstructionSet("AVX-512", _dot_halves, _dot_bytes, _look_up_bytes, registers=32)
