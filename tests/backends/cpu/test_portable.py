"""The kernels must be right on a processor that has none of this one's extensions."""

import os
import subprocess
import sys


def test_the_back_end_suites_pass_on_a_generic_processor(pytestconfig):
    suites = ["tests/backends/test_decoder.py", "tests/backends/test_draws.py"]
    suites.append("tests/backends/cpu/test_products.py")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "cpu", *suites],
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr
