"""The portable kernels are right, and give the very bits that this processor's own do."""

import os
import platform
import subprocess
import sys

import pytest

from tests.backends.cpu import elsewhere

# Only fused multiply-add is left. The libraries take their plainest paths too, so that a table or
# a packed weight that depended on them would change.
PLAIN_X86 = {
    "NUMBA_CPU_NAME": "generic",
    "NUMBA_CPU_FEATURES": "+fma",
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "NPY_ENABLE_CPU_FEATURES": "SSE2",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="every Arm processor has NEON")
def test_a_generic_processor_passes_the_suites_with_the_same_answers(pytestconfig, tmp_path):
    elsewhere.record(tmp_path)
    run = subprocess.run(
        [sys.executable, "-m", elsewhere.__name__, tmp_path, *elsewhere.SUITES],
        env=os.environ | PLAIN_X86,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.startswith("portable: ")
