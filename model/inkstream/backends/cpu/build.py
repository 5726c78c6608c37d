"""From a model's float weights to its `Image`. This is the part of a start that needs torch."""

from collections.abc import Callable, Mapping

from torch import Tensor

from inkstream.backends.cpu.calibration import sample_inputs
from inkstream.backends.cpu.image import DRAFT, EXACT, Image
from inkstream.backends.cpu.runtime.program import Recorder
from inkstream.progress import Tracked
from inkstream.spec import ModelSpec


def build_image(
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    bits_of: Callable[[str], int],
    draft: bool = False,
    threads: int = 1,
) -> Image:
    """`bits_of` chooses each matrix's format by its name, such as "blocks.0.mlp.fc1".

    The result does not depend on `threads`.
    """
    recorder, samples = Recorder(spec, threads), None
    if any(bits_of(name.removesuffix(".weight")) == 4 for name in weights):
        samples = sample_inputs(spec, build_image(spec, weights, lambda matrix: 8), threads)
    programs = {EXACT: recorder.record(Tracked("Packing the weights", weights), bits_of, samples)}
    if draft:
        samples = sample_inputs(spec, recorder.image(programs), threads)
        tracked = Tracked("Packing the draft", weights)
        programs[DRAFT] = recorder.record(tracked, lambda matrix: 4, samples)
    return recorder.image(programs)
