"""Builds the back end on the current GPU and checks it, or says in one line why it cannot."""

from collections.abc import Mapping

import torch
from torch import Tensor
from triton import TritonError

from inkstream.backends.cuda.backend import CudaBackend
from inkstream.backends.cuda.gpu import Gpu
from inkstream.backends.cuda.probe import first_line
from inkstream.backends.cuda.self_check import DisagreementError, check_graphs
from inkstream.backends.cuda.tuning import Tuning
from inkstream.backends.interface import Capacity
from inkstream.errors import DeviceError
from inkstream.spec import ModelSpec


def start_backend(
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    capacity: Capacity,
    dependent_launch: bool = True,
    tuning: Tuning | None = None,
) -> CudaBackend:
    gpu = Gpu(dependent_launch)
    try:
        backend = CudaBackend(spec, weights, capacity, gpu, tuning)
        check_graphs(backend, spec, weights)
    except torch.OutOfMemoryError:
        raise  # it has other remedies
    # Triton reports the failures of the driver and of its compiler's passes as RuntimeError.
    except (DisagreementError, TritonError, RuntimeError, OSError) as error:
        switch = "dependent_launch to off, or " if gpu.chained else ""
        raise DeviceError(
            f"the CUDA kernels do not work on {gpu.name}: {first_line(error)}. "
            f"Set {switch}precision to 32"
        ) from error
    return backend
