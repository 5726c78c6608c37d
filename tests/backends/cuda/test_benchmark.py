"""bench/gpu.py, as far as it runs without a GPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton exists only for Linux")

SCRIPT = Path(__file__).parents[3] / "bench" / "gpu.py"


def test_a_rehearsal_checks_both_models_and_then_fills_every_row():
    done = subprocess.run([sys.executable, SCRIPT, "--rehearse"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(\S+): mean KL", done.stdout) == ["GPT-2", "Qwen3-0.6B"]
    assert len(re.findall(r"(HTTP|engine): [\d,]+ tokens/s, target", done.stdout)) == 4
    assert "256 x (2 + 2), HTTP" in done.stdout  # the log of so many requests would fill a pipe
    assert len(re.findall(r"tilings: prefetch_bytes 0: [\d.]+x", done.stdout)) == 2
    assert len(re.findall(r"transformers [\d,]+ tokens/s", done.stdout)) == 4
