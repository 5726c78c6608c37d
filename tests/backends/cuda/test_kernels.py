"""The kernels without a GPU. Triton either interprets or compiles, so each gets its own process."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton exists only for Linux")

ROOT = Path(__file__).parents[3]
SHARED_MEMORY_BYTES = 99 * 1024  # on sm_86 and sm_89, the least of any GPU from Ampere on
MATRIX_INSTRUCTION = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
KERNELS = {"embed", "normalize", "multiply", "store", "attend", "merge", "keep_drawn"}
KERNELS |= {"survey", "pick"}
TILED = {"multiply", "attend"}
UNEVEN = "gemma-4-e2b"
FURTHER_KERNELS = {
    UNEVEN: {"add_normed", "rescale"},
    "qwen3.5-0.8b": {"convolve", "remember", "recur", "rescale"},
    "lfm2-350m": {"convolve", "remember"},
}
TARGETS = {
    80: ["qwen3-0.6b", "exact-gelu", "lfm2-350m", "bert"],
    90: ["gpt2-small", "llama", "sinusoidal", UNEVEN, "qwen3.5-0.8b"],
}


def run_python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def jobs():
    """Started together, so that the compiler works while the interpreter does."""
    checks = "pytest", "-q", "-p", "no:cacheprovider", "tests/backends/cuda/check_kernels.py"
    with ThreadPoolExecutor(2) as pool:
        started = {"interpreter": pool.submit(run_python, *checks, interpret=True)}
        for capability, models in TARGETS.items():
            command = "tests.backends.cuda.compile_kernels", str(capability), *models
            started[capability] = pool.submit(run_python, *command, interpret=False)
        yield started


@pytest.fixture(params=TARGETS, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture
def compiled(jobs, capability):
    return [json.loads(line) for line in jobs[capability].result().splitlines()]


def test_the_back_end_agrees_with_torch_under_the_interpreter(jobs):
    summary = jobs["interpreter"].result().splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary


def test_every_kernel_compiles_within_shared_memory(compiled, capability):
    expected = KERNELS.union(*(FURTHER_KERNELS.get(name, ()) for name in TARGETS[capability]))
    assert {kernel["name"] for kernel in compiled if kernel["machine_code_bytes"]} == expected
    assert max(kernel["shared_bytes"] for kernel in compiled) <= SHARED_MEMORY_BYTES


def test_all_tiles_sum_with_one_instruction(compiled):
    products = [kernel for kernel in compiled if kernel["name"] in TILED]
    assert all(kernel["matrix_instructions"] == [MATRIX_INSTRUCTION] for kernel in products)


@pytest.mark.parametrize(("name", "most_bytes"), [("multiply", 0), ("attend", 64)])
def test_tiles_fit_their_registers(compiled, name, most_bytes):
    assert max(each["spilled_bytes"] for each in compiled if each["name"] == name) <= most_bytes


def test_all_buckets_share_the_kernels_that_reduce(compiled):
    # An encoder has a second norm, for its result.
    even = [kernel for kernel in compiled if kernel["model"] not in (UNEVEN, "bert")]
    versions = Counter((kernel["model"], kernel["name"]) for kernel in even)
    reducing = (KERNELS | {"convolve", "recur"}) - TILED - {"keep_drawn"}
    assert {count for (_, name), count in versions.items() if name in reducing} == {1}


def test_a_chained_kernel_touches_no_memory_before_its_turn(compiled, capability):
    assert {kernel["waits_first"] for kernel in compiled} == {capability >= 90}
    assert any(kernel["prefetches"] for kernel in compiled) == (capability >= 90)
