"""From a model's float weights to its `Image`. This is the part of a start that needs torch."""

from collections.abc import Callable, Mapping

from torch import Tensor

from inkstream.backends.cpu.image import DRAFT, EXACT, Image
from inkstream.backends.cpu.runtime.program import Recorder
from inkstream.progress import Tracked
from inkstream.spec import ModelSpec


def build_image(
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    bits_of: Callable[[str], int],
    draft: bool = False,
) -> Image:
    """`bits_of` chooses each matrix's format by its name, such as "blocks.0.mlp.fc1"."""
    recorder = Recorder(spec)
    programs = {EXACT: recorder.record(Tracked("Packing the weights", weights), bits_of)}
    if draft:
        programs[DRAFT] = recorder.record(Tracked("Packing the draft", weights), lambda matrix: 8)
    return recorder.image(programs)
