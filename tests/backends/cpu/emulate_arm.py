"""Runs the kernels' tests on an emulated aarch64, and compares its seeded answers with this CPU's.

    python -m tests.backends.cpu.emulate_arm [--folder F] [--processor P] [PYTEST ARGUMENTS]

It needs Debian's qemu-user and mmdebstrap. The first run installs aarch64's Python and wheels in
the folder. Everything is emulated except LLVM, which would take many minutes: this machine compiles
each kernel for aarch64 when the emulated process asks for it.
"""

import argparse
import compileall
import os
import pickle
import subprocess
import sys
import tempfile
from importlib.metadata import requires, version
from pathlib import Path

from inkstream.backends.cpu.simd.kernel_cache import KernelCache
from tests.backends.cpu import elsewhere

FEATURES = {"neoverse-n1": "+neon,+dotprod", "cortex-a72": "+neon"}
TORCH = "torch==2.10.0"  # PyPI's later builds for aarch64 need gigabytes of CUDA's libraries
HOST_PYTHON = "EMULATION_HOST_PYTHON"


def install(folder):
    debian = ["--variant=extract", "--architectures=arm64", "--include=python3,libstdc++6"]
    subprocess.run(["mmdebstrap", *debian, "bookworm", folder / "root"], check=True)
    needs = [need for need in requires("inkstream") if "extra" not in need and "torch" not in need]
    same = [f"{name}=={version(name)}" for name in ("llvmlite", "numba", "numpy")]
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    wheels = [*platforms, "--platform=manylinux2014_aarch64", "--python-version=3.11"]
    pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", *wheels]
    # pip would judge torch's needs as those of this machine, so they are named here.
    others = ["filelock", "fsspec", "hypothesis", "networkx", "pytest", "sympy"]
    subprocess.run([*pip, "--target", folder / "packages", *needs, *same, *others], check=True)
    subprocess.run([*pip, "--target", folder / "packages", "--no-deps", TORCH], check=True)
    compileall.compile_dir(folder / "root/usr/lib/python3.11", quiet=2)
    (folder / "installed").touch()


def host():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".venv-arm"))
    parser.add_argument("--processor", choices=FEATURES, default="neoverse-n1")
    options, tests = parser.parse_known_args()
    folder = options.folder.resolve()
    if not (folder / "installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        install(folder)
    python = ["qemu-aarch64", "-cpu", options.processor, "-L", folder / "root"]
    python += ["-E", f"PYTHONPATH={Path('model').resolve()}:{folder / 'packages'}"]
    environment = os.environ | {
        HOST_PYTHON: sys.executable,
        "NUMBA_CPU_NAME": options.processor,
        "NUMBA_CPU_FEATURES": FEATURES[options.processor],
    }
    with tempfile.TemporaryDirectory() as models:
        elsewhere.record(Path(models))
        program = [folder / "root/usr/bin/python3", "-m", __spec__.name, models]
        command = [*python, *program, *(tests or elsewhere.SUITES)]
        return subprocess.run(command, env=environment).returncode


def guest():
    load = KernelCache.load_overload

    def load_or_ask_host(cache, signature, context):
        if found := load(cache, signature, context):
            return found
        request = cache._function.__module__, cache._function.__name__, signature
        compiler = [os.environ[HOST_PYTHON], "-m", "tests.backends.cpu.cross_compile"]
        subprocess.run(
            [*compiler, "entry_point", *context.codegen().magic_tuple()],
            input=pickle.dumps(request),
            env=os.environ | {"PYTHONPATH": "model"},
            check=True,
        )
        return load(cache, signature, context)

    KernelCache.load_overload = load_or_ask_host
    return elsewhere.main(*sys.argv[1:])


if __name__ == "__main__":
    sys.exit(guest() if HOST_PYTHON in os.environ else host())
