"""VNNI: `vpdpwssd` and `vpdpbusd`, which multiply and add in one, on top of AVX2 or AVX-512.

For Intel's cores, LLVM splits `vpdpwssd` into two instructions again. It leaves the saturating form
alone, which is as fast, and gives the same sums since every part of a dot product fits an int32.
"""

from typing import Any

from inkstream.backends.cpu.simd.instruction_sets.avx2 import AVX2
from inkstream.backends.cpu.simd.instruction_sets.avx512 import AVX512
from inkstream.backends.cpu.simd.instruction_sets.portable import (
    Emitter,
    InstructionSet,
    by_register,
)


def _with_vnni(base: InstructionSet, name: str, register_bits: int) -> InstructionSet:
    def emitter(instruction: str) -> Emitter:
        def emit(builder: Any, *vectors: Any) -> Any:
            intrinsic = f"llvm.x86.avx512.{instruction}.{register_bits}"
            return by_register(builder, intrinsic, 512 // register_bits, 32, *vectors)

        return emit

    return base._replace(
        name=name, add_dot_halves=emitter("vpdpwssds"), add_dot_quads=emitter("vpdpbusd")
    )


AVX_VNNI = _with_vnni(AVX2, "AVX-VNNI", 256)
AVX512_VNNI = _with_vnni(AVX512, "AVX-512 VNNI", 512)
