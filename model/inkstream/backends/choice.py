"""Picks the back end for a device and a precision."""

from collections.abc import Mapping
from typing import Literal, get_args

from joblib import cpu_count
from torch import Tensor

from inkstream.backends.interface import Backend, Capacity
from inkstream.backends.reference import ReferenceBackend
from inkstream.config import GptConfig
from inkstream.errors import DeviceError

Device = Literal["auto", "cpu"]
Precision = Literal[16, 32]

CPU_MAX_BATCH = 64
CPU_CHUNK_TOKENS = 128  # enough rows for full speed, and short pauses for running streams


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
    _check_choice("device", device, get_args(Device))
    _check_choice("precision", precision, get_args(Precision))
    sizes = {"threads": threads, "max_batch": max_batch, "kv_cache_mb": kv_cache_mb}
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise DeviceError(f"{name} must be at least 1, got {size}")

    threads = threads or cpu_count(only_physical_cores=True)  # within a container's quota
    capacity = Capacity(max_batch or CPU_MAX_BATCH, CPU_CHUNK_TOKENS, threads, kv_cache_mb)
    if precision == 32:
        return ReferenceBackend(config, weights, capacity)
    from inkstream.backends.cpu.backend import CpuBackend  # numba is slow to import

    return CpuBackend(config, weights, capacity)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise DeviceError(f"{name} {value!r} is not one of: {', '.join(map(str, choices))}")
