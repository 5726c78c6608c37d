"""From a model's float weights to its `Image`. This is the part of a start that needs torch."""

from collections.abc import Callable, Mapping

from torch import Tensor

from inkstream.backends.cpu.image import EXACT, Image
from inkstream.backends.cpu.runtime.program import Recorder
from inkstream.spec import ModelSpec


def build_image(
    spec: ModelSpec, weights: Mapping[str, Tensor], bits_of: Callable[[str], int]
) -> Image:
    """`bits_of` chooses each matrix's format by its name, such as "blocks.0.mlp.fc1"."""
    recorder = Recorder(spec)
    return recorder.image({EXACT: recorder.record(weights, bits_of)})
