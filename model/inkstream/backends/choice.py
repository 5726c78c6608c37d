"""Picks the back end for a device and a precision."""

import logging
from collections.abc import Mapping
from typing import Literal, get_args

import torch
from joblib import cpu_count
from torch import Tensor

from inkstream.backends.cuda import probe
from inkstream.backends.interface import Backend, Capacity
from inkstream.backends.reference import ReferenceBackend
from inkstream.config import GptConfig
from inkstream.errors import DeviceError

logger = logging.getLogger(__name__)

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal[16, 8, 32]

PRECISIONS: dict[str, tuple[Precision, ...]] = {"cpu": (16, 8, 32), "cuda": (16, 32)}
MAX_BATCH = {"cpu": 64, "cuda": 256}
CHUNK_TOKENS = {"cpu": 128, "cuda": 768}  # enough rows for full speed, and short pauses for streams


def resolve_device(device: Device, *, needs_triton: bool = False) -> str:
    """Either "cpu" or "cuda". "auto" passes over an unusable GPU, with a warning."""
    _check_choice("device", device, get_args(Device))
    if device == "cpu" or (device == "auto" and not probe.gpu_present()):
        return "cpu"
    obstacle = probe.torch_obstacle() or (probe.triton_obstacle() if needs_triton else None)
    if obstacle is None:
        return "cuda"
    if device == "cuda":
        raise DeviceError(f"cannot use CUDA: {obstacle}, or use --device cpu")
    logger.warning("Running on the CPU, although there is a GPU: %s", obstacle)
    return "cpu"


def create_backend(
    config: GptConfig,
    weights: Mapping[str, Tensor],
    *,
    device: Device = "auto",
    precision: Precision = 16,
    threads: int | None = None,
    max_batch: int | None = None,
    kv_cache_mb: int | None = None,
) -> Backend:
    _check_choice("precision", precision, get_args(Precision))
    sizes = {"threads": threads, "max_batch": max_batch, "kv_cache_mb": kv_cache_mb}
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise DeviceError(f"{name} must be at least 1, got {size}")
    chosen = resolve_device(device, needs_triton=precision != 32)
    _check_precision(chosen, precision)

    threads = threads or cpu_count(only_physical_cores=True)  # within a container's quota
    capacity = Capacity(max_batch or MAX_BATCH[chosen], CHUNK_TOKENS[chosen], threads, kv_cache_mb)
    try:
        return _build(config, weights, capacity, chosen, precision)
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            "the model and its KV cache do not fit the GPU's free memory. "
            "Lower --kv-cache-mb or --max-batch, or use --device cpu"
        ) from error


def _build(
    config: GptConfig,
    weights: Mapping[str, Tensor],
    capacity: Capacity,
    device: str,
    precision: Precision,
) -> Backend:
    if precision == 32:
        return ReferenceBackend(config, weights, capacity, device)
    if device == "cuda":
        from inkstream.backends.cuda.backend import CudaBackend  # only CUDA's torch brings Triton
        from inkstream.backends.cuda.gpu import Gpu

        return CudaBackend(config, weights, capacity, Gpu())
    from inkstream.backends.cpu.backend import CpuBackend  # numba is slow to import

    return CpuBackend(config, weights, capacity, precision)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise DeviceError(f"{name} {value!r} is not one of: {', '.join(map(str, choices))}")


def _check_precision(device: str, precision: Precision) -> None:
    if precision not in PRECISIONS[device]:
        other = next(name for name, offered in PRECISIONS.items() if precision in offered)
        offered = " or ".join(map(str, PRECISIONS[device]))
        raise DeviceError(
            f"{device} has no precision {precision}. Use --precision {offered}, or --device {other}"
        )
