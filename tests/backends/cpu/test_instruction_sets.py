"""Each processor gets its instruction set, whose inner loops keep their sums in registers."""

import json
import re
import subprocess
import sys

import pytest

from inkstream.backends.cpu.simd.instruction_sets.choice import instruction_set

X86, ARM, MAC = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-darwin24.1.0"
SPILL = r"mm\d.*%rsp|%rsp.*mm\d|\b[qd]\d+, \[sp"


@pytest.mark.parametrize(
    ("processor", "name"),
    [
        ((X86, "sandybridge", "+avx,-avx2"), "portable"),
        ((X86, "znver3", "+avx2,-avxvnni,-avx512bw"), "AVX2"),
        ((X86, "skylake-avx512", "+avx2,+avx512bw,-avx512vnni"), "AVX-512"),
        ((X86, "alderlake", "+avx2,+avxvnni,-avx512bw"), "AVX-VNNI"),
        ((X86, "znver5", "+avx2,+avxvnni,+avx512bw,+avx512vnni"), "AVX-512 VNNI"),
        ((ARM, "cortex-a72", "+neon,-dotprod"), "NEON"),
        ((ARM, "neoverse-n1", "+neon,+dotprod"), "NEON dotprod"),
        ((MAC, "apple-m2", ""), "NEON dotprod"),
    ],
)
def test_the_choice(processor, name):
    assert instruction_set(*processor).name == name


def loops_with(instruction, assembly):
    """The lines of each loop that holds the instruction, and no other such loop."""
    lines, found, done = assembly.splitlines(), [], -1
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    for end, line in enumerate(lines):
        start = labels.get(line.split()[-1] if line.strip() else None, end)
        if done < start < end and any(instruction in each for each in lines[start:end]):
            found.append([each for each in lines[start : end + 1] if not each.endswith(":")])
            done = end
    return found


@pytest.mark.parametrize(
    ("processor", "for_halves", "for_bytes"),
    [
        ((X86, "alderlake", "+avx2,+avxvnni"), "vpdpwssd", "vpdpbusd"),
        ((X86, "icelake-server", "+avx512bw,+avx512vnni"), "vpdpwssd", "vpdpbusd"),
        ((ARM, "neoverse-n1", "+neon,+dotprod"), "smlal", "sdot"),
    ],
    ids=["AVX-VNNI", "AVX-512 VNNI", "Arm"],
)
def test_inner_loops_use_the_processors_own_instructions_and_registers(
    processor, for_halves, for_bytes, pytestconfig
):
    command = [sys.executable, "-m", "tests.backends.cpu.cross_compile", "loops", *processor]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=120)
    for bits, assembly in json.loads(output).items():
        instruction = for_halves if bits == "16" else for_bytes
        loops = loops_with(instruction, assembly)
        assert loops, bits
        for loop in loops:
            text = "\n".join(loop)
            # Except with AVX-512, the table of 4-bit levels displaces a few sums.
            allowed = len(loop) / 8 if bits == "4" and "avx512" not in processor[2] else 0
            assert len(re.findall(SPILL, text)) <= allowed, f"{bits}\n{text}"
            assert "vpmadd" not in text
            assert text.count(instruction) >= len(loop) / 8, f"{bits}\n{text}"
