"""The instruction set of the processor that numba compiles for."""

from numba.core.registry import cpu_target

from inkstream.backends.cpu.simd.instruction_sets.arm import NEON, NEON_DOT
from inkstream.backends.cpu.simd.instruction_sets.avx2 import AVX2
from inkstream.backends.cpu.simd.instruction_sets.avx512 import AVX512
from inkstream.backends.cpu.simd.instruction_sets.portable import PORTABLE, InstructionSet
from inkstream.backends.cpu.simd.instruction_sets.vnni import AVX512_VNNI, AVX_VNNI


def instruction_set(triple: str, processor: str, features: str) -> InstructionSet:
    """The best for a processor, as LLVM describes it."""
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if "avx512bw" in has:
        return AVX512_VNNI if "avx512vnni" in has else AVX512
    if "avx2" in has:
        return AVX_VNNI if "avxvnni" in has else AVX2
    # On macOS, LLVM may list no features. The name implies them, and every Mac has `sdot`.
    if "dotprod" in has or (triple.startswith("arm64-apple") and processor.startswith("apple")):
        return NEON_DOT
    return NEON if triple.startswith(("aarch64", "arm64")) else PORTABLE


HOST = instruction_set(*cpu_target.target_context.codegen().magic_tuple())
