"""Builds back ends for a GPU that is not there, and prints a line of JSON about each kernel.

python -m tests.backends.cuda.compile_kernels CAPABILITY MODEL...
"""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from inkstream import GptConfig
from inkstream.backends.choice import CHUNK_TOKENS
from inkstream.backends.cuda.backend import CudaBackend
from inkstream.backends.cuda.gpu import launch_options
from inkstream.backends.interface import Capacity
from inkstream.checkpoints.shapes import parameter_shapes
from inkstream.settings import MAX_BATCH
from inkstream.spec import spec_of
from tests.support.embedding import tiny_embedder
from tests.support.families import PUBLISHED, published_spec
from tests.support.models import VARIANTS, with_windows

MODELS = VARIANTS | {
    "gpt2-small": GptConfig(layers=2),
    "qwen3-0.6b": replace(
        VARIANTS["qwen3"],
        vocab_size=151_936,
        max_positions=40_960,
        heads=16,
        kv_heads=8,
        dimension=1024,
        head_dimension=128,
        mlp_dimension=3072,
    ),
    "wide-heads": replace(VARIANTS["qwen3"], heads=32, kv_heads=1, head_dimension=256),
}
WINDOWS = {"llama": 100, "exact-gelu": 100}


class CompilingGpu:
    """Compiles what `Gpu` would launch. Its tensors have shapes but no memory."""

    device = torch.device("meta")
    active = nullcontext

    def __init__(self, capability):
        self.kernels = {}
        self._options = launch_options(chained=capability >= 90)
        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)

    def run(self, kernel, grid, *arguments, **named):
        assert max(grid[1:], default=1) < 2**16
        compiled = kernel.run(*arguments, **named, **self._options, grid=grid, warmup=True)
        self.kernels[compiled.hash] = compiled

    def record(self, work):
        work()

    def free_bytes(self):
        return 2**36

    def finish(self):
        """Nothing is ever queued."""


def spilled_bytes(kernel):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def describe(kernel):
    ptx = kernel.asm["ptx"]
    first_access = re.search(r"griddepcontrol\.wait|\b(ld|st)\.global|cp\.async", ptx)
    return {
        "name": kernel.name,
        "machine_code_bytes": len(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        "matrix_instructions": sorted(set(re.findall(r"\b(?:wg)?mma[._][\w.]+", ptx))),
        "spilled_bytes": spilled_bytes(kernel),
        "waits_first": first_access[0] == "griddepcontrol.wait",
        "prefetches": "prefetch.global.L2" in ptx.partition("griddepcontrol.wait")[0],
    }


def compile_model(name, capability):
    if name == "bert":
        spec = tiny_embedder(name)[1]
    elif name in PUBLISHED:
        spec = published_spec(name)
    else:
        spec = with_windows(spec_of(MODELS[name]), *[WINDOWS.get(name)] * MODELS[name].layers)
    gpu, shapes = CompilingGpu(capability), parameter_shapes(spec)
    weights = {  # the host reads some vectors
        name: torch.zeros(shape, device="meta" if len(shape) > 1 else "cpu")
        for name, shape in shapes.items()
    }
    CudaBackend(spec, weights, Capacity(MAX_BATCH["cuda"], CHUNK_TOKENS["cuda"]), gpu)
    return list(gpu.kernels.values())


if __name__ == "__main__":
    for model in sys.argv[2:]:
        for kernel in compile_model(model, int(sys.argv[1])):
            print(json.dumps({"model": model, **describe(kernel)}))
