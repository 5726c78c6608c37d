"""Whether a model's weights fit the host's memory, and how much they leave for the KV cache."""

from inkstream.backends.interface import MEBIBYTE
from inkstream.errors import DeviceError
from inkstream.machine import usable_memory
from inkstream.settings import Precision

BYTES_PER_WEIGHT: dict[Precision, float] = {32: 4, 16: 2, 8: 1.2, 4: 0.65}
CALIBRATION_BYTES, CALIBRATION_BYTES_PER_WEIGHT = 200 * MEBIBYTE, 0.5
"""For samples and their KV cache, while 4-bit weights are being made from 8- or 16-bit ones."""
RUNTIME_BYTES = 450 * MEBIBYTE
"""Python, its libraries, and a step's activations."""
KV_SHARE = 0.75
"""Of the rest. Requests need some too."""
LEAST_KV_BYTES = 16 * MEBIBYTE


def spare_bytes(parameters: int, precision: Precision, draft: bool = False) -> int:
    """The most that the KV cache takes by default. A model that leaves nothing is refused."""
    usable = usable_memory()
    needs = {bits: RUNTIME_BYTES + size * parameters for bits, size in BYTES_PER_WEIGHT.items()}
    needs[4] = needs[8] + _calibration_bytes(parameters)  # it is calibrated on the 8-bit model
    fitting = [bits for bits, need in needs.items() if need + LEAST_KV_BYTES <= usable]
    if precision not in fitting:
        remedy = f"Set precision to {fitting[0]}" if fitting else "Use a smaller model"
        raise DeviceError(
            f"the model needs {needs[precision] / MEBIBYTE:,.0f} MB of memory at {precision} bits, "
            f"and this process may use {usable // MEBIBYTE:,} MB. {remedy}"
        )
    return int(KV_SHARE * _left(parameters, precision, draft))


def draft_fits(parameters: int, precision: Precision) -> bool:
    """Whether there is room to make a 4-bit copy beside the weights."""
    needed = _calibration_bytes(parameters) + LEAST_KV_BYTES
    return _left(parameters, precision, draft=True) >= needed


def _calibration_bytes(parameters: int) -> float:
    return CALIBRATION_BYTES + CALIBRATION_BYTES_PER_WEIGHT * parameters


def _left(parameters: int, precision: Precision, draft: bool) -> float:
    size = BYTES_PER_WEIGHT[precision] + draft * BYTES_PER_WEIGHT[4]
    return usable_memory() - RUNTIME_BYTES - size * parameters
