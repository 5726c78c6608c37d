"""Picks the back end for a device and a precision."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from inkstream.backends.cost import StepCost
from inkstream.backends.cpu.image import Image
from inkstream.backends.cuda import probe
from inkstream.backends.fit import draft_fits, spare_bytes
from inkstream.backends.interface import MEBIBYTE, SHARED_KV_BYTES, Backend, Capacity
from inkstream.backends.neighbours import ALONE, Neighbours
from inkstream.errors import DeviceError
from inkstream.machine import default_threads
from inkstream.settings import MAX_BATCH, Device, LoadSettings, Precision
from inkstream.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

PRECISIONS: dict[str, tuple[Precision, ...]] = {"cpu": (16, 8, 4, 32), "cuda": (16, 32)}
CHUNK_TOKENS = {"cpu": 128, "cuda": 768}  # enough rows for full speed, and short pauses for streams
STEP_BUDGET = {"cpu": 8 * 10**9, "cuda": 8 * 10**12}
"""Multiply-adds for a CPU thread, which take it about 0.15 s, or for a whole GPU."""


def resolve_device(
    device: Device, *, needs_triton: bool = False, falls_back: bool = True
) -> Device:
    """Either "cpu" or "cuda". If it `falls_back`, "auto" passes over an unusable GPU."""
    LoadSettings.checked(device=device)
    if device == "cpu" or (device == "auto" and not probe.gpu_present()):
        return "cpu"
    obstacle = probe.torch_obstacle() or (probe.triton_obstacle() if needs_triton else None)
    if obstacle is None:
        return "cuda"
    if device == "cuda" or not falls_back:
        raise DeviceError(f"cannot use CUDA: {obstacle}, or set device to cpu")
    logger.warning("Running on the CPU, although there is a GPU: %s", obstacle)
    return "cpu"


def device_for(asked: LoadSettings) -> Device:
    """Where these settings run a model, or why they cannot."""
    precision, falls_back = asked.precision, asked.cpu_fallback == "on"
    chosen = resolve_device(asked.device, needs_triton=precision != 32, falls_back=falls_back)
    if precision not in PRECISIONS[chosen]:
        other = next(name for name, offered in PRECISIONS.items() if precision in offered)
        offered = " or ".join(map(str, PRECISIONS[chosen]))
        raise DeviceError(
            f"{chosen} has no precision {precision}. Set it to {offered}, or device to {other}"
        )
    return chosen


def packs(asked: LoadSettings) -> bool:
    """Whether the CPU's kernels will run the model. The device must have been resolved."""
    return asked.device == "cpu" and asked.precision != 32


def pack_weights(
    spec: ModelSpec, weights: "Mapping[str, Tensor]", parameters: int, asked: LoadSettings
) -> Image:
    """For the CPU's kernels. Of the settings, only the precision and speculation may count."""
    from inkstream.backends.cpu.build import build_image

    if spec.pooling and asked.precision == 4:  # it writes no text to be calibrated on
        raise DeviceError("an embedding model has no precision 4. Set it to 16 or 8")
    spare_bytes(parameters, asked.precision)  # refuses a model that does not fit
    draft, threads = _drafts(spec, parameters, asked), asked.threads or default_threads()
    return build_image(spec, weights, lambda matrix: asked.precision, draft, threads)


def _drafts(spec: ModelSpec, parameters: int, asked: LoadSettings) -> bool:
    """Whether the model gets a 4-bit copy."""
    wanted = asked.precision in (16, 8) and _speculates(spec, asked)
    return wanted and draft_fits(parameters, asked.precision)


def _speculates(spec: ModelSpec, asked: LoadSettings) -> bool:
    from inkstream.backends.cpu.speculation import worth_speculating

    return asked.speculation == "auto" and worth_speculating(spec, asked.precision)


def create_backend(
    spec: ModelSpec,
    weights: "Mapping[str, Tensor] | Image",
    parameters: int = 0,
    neighbours: Neighbours = ALONE,
    **settings: Any,
) -> Backend:
    """`parameters` counts the weights, before any is read. `settings` are `LoadSettings`.

    Weights that are already packed for these settings need no torch.
    """
    asked = LoadSettings.checked(**settings)
    precision, chosen = asked.precision, device_for(asked)
    threads = asked.threads or default_threads()
    cost = StepCost.of(spec, STEP_BUDGET[chosen] * (threads if chosen == "cpu" else 1))
    spare, kv_cache_mb = SHARED_KV_BYTES, asked.kv_cache_mb
    if chosen == "cpu":
        spare = spare_bytes(parameters, precision, _drafts(spec, parameters, asked))
        spare = neighbours.part_of_host(spare)
    elif neighbours.later and precision != 32 and not kv_cache_mb:
        kv_cache_mb = _part_of_gpu(parameters * precision // 8, neighbours) // MEBIBYTE
    capacity = Capacity(
        asked.max_batch or MAX_BATCH[chosen],
        max(CHUNK_TOKENS[chosen], 0 if spec.causal else spec.context),  # an encoder's whole text
        threads,
        kv_cache_mb,
        cost,
        spare,
        whole_spans=not spec.causal,
        rope_switch=spec.rope_switch,
    )
    if not isinstance(weights, Image):
        if chosen == "cuda" or precision == 32:
            return _torch_backend(spec, weights, capacity, chosen, asked)
        weights = pack_weights(spec, weights, parameters, asked)
    from inkstream.backends.cpu.backend import CpuBackend  # numba is slow to import

    return CpuBackend(spec, weights, capacity, _speculates(spec, asked))


def _part_of_gpu(weight_bytes: int, neighbours: Neighbours) -> int:
    """By default a KV cache would take nearly all of the GPU, and leave none for later models."""
    from inkstream.backends.cuda.backend import KV_SHARE  # needs Triton
    from inkstream.backends.cuda.gpu import Gpu

    return neighbours.part_of_gpu(Gpu().free_bytes() - weight_bytes, KV_SHARE)


def _torch_backend(
    spec: ModelSpec,
    weights: "Mapping[str, Tensor]",
    capacity: Capacity,
    device: str,
    asked: LoadSettings,
) -> Backend:
    import torch

    from inkstream.backends.reference import ReferenceBackend

    try:
        if asked.precision == 32:
            return ReferenceBackend(spec, weights, capacity, device)
        from inkstream.backends.cuda.start import start_backend  # needs Triton

        return start_backend(spec, weights, capacity, asked.dependent_launch == "auto")
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            "the model and its KV cache do not fit the GPU's free memory. "
            "Lower kv_cache_mb or max_batch, or set device to cpu"
        ) from error
