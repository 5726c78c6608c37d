"""Every call to CUDA: one stream, its graphs, and copies that do not make the host wait."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

ONE_MATRIX_INSTRUCTION = {"DISABLE_MMA_V3": "1", "DISABLE_MMA_V5": "1"}
"""From Hopper on, Triton would give large tiles another instruction, which may round otherwise."""

_preparing = threading.Lock()


@contextmanager
def preparing() -> Iterator[None]:
    """For compiling, capturing and taking a share of free memory. Other engines may run meanwhile.

    One thread at a time comes here, since torch allows one capture at a time in a process.
    """
    # A tensor made in a caller's inference mode could not be written by the engine's thread.
    with _preparing, torch.inference_mode(False):
        added = ONE_MATRIX_INSTRUCTION.keys() - os.environ.keys()
        os.environ.update({name: ONE_MATRIX_INSTRUCTION[name] for name in added})
        try:
            yield
        finally:
            for name in added:  # the caller's own kernels keep the faster instructions
                del os.environ[name]


def launch_options(chained: bool) -> dict[str, bool]:
    """A `chained` kernel is set up while the one before it runs: see `await_turn`."""
    # Left to fuse products with sums, the compiler could round each tiling in its own places.
    return {"chained": chained, "launch_pdl": chained, "enable_fp_fusion": False}


class Gpu:
    """Work runs in the order in which it is queued, and must be queued within `active`."""

    def __init__(self, dependent_launch: bool = True) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._stream = torch.cuda.Stream(self.device)
        self._stream.wait_stream(torch.cuda.current_stream())  # which may be writing the weights
        self.name = torch.cuda.get_device_name(self.device)
        self.chained = dependent_launch and torch.cuda.get_device_capability(self.device) >= (9, 0)
        self._options = launch_options(self.chained)

    def active(self) -> AbstractContextManager[object]:
        """The current device and stream are settings of a thread, and several threads come here."""
        return torch.cuda.stream(self._stream)

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def run(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        kernel[grid](*arguments, **named, **self._options)

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """A function that queues all the kernels of `work` at once. `work` allocates nothing."""
        work()  # compiles and loads the kernels, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread's use of CUDA would spoil the capture.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def upload(self, source: Tensor, target: Tensor) -> None:
        # torch keeps pinned memory from being used again until the copies from it have run.
        target.copy_(source.pin_memory(), non_blocking=True)

    def copy_rows(self, table: Tensor, source: Tensor, target: Tensor) -> None:
        table[target] = table[source]

    def download(self, source: Tensor) -> Callable[[], Tensor]:
        """Queue a copy to the host. The function returned waits for it, and for nothing later."""
        target = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        target.copy_(source, non_blocking=True)
        copied = self._stream.record_event()

        def wait() -> Tensor:
            copied.synchronize()
            return target

        return wait

    def finish(self) -> None:
        self._stream.synchronize()
