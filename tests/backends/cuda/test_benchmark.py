"""bench/gpu.py, as far as it runs without a GPU."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "bench" / "gpu.py"


def test_a_rehearsal_checks_both_models_and_then_fills_every_row():
    done = subprocess.run([sys.executable, SCRIPT, "--rehearse"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    checks, _, timings = done.stdout.partition("tokens/s")
    assert re.findall(r"(\S+): mean KL", checks) == ["GPT-2", "Qwen3-0.6B"]
    assert len(re.findall(r"(HTTP|engine) +[\d,]+ +[\d,]+ +[\d.]+x", timings)) == 4
