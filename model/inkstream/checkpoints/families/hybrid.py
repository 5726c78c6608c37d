"""What families share whose layers are partly recurrent."""

from collections.abc import Sequence
from dataclasses import replace

from inkstream.checkpoints.families.llama import with_attention
from inkstream.checkpoints.files import Settings
from inkstream.config import GptConfig
from inkstream.spec import ModelSpec, RecurrentSpec, spec_of


def hybrid_spec(
    config: GptConfig,
    settings: Settings,
    mixer: RecurrentSpec,
    recurrent: Sequence[bool],
    gated_attention: bool = False,
) -> ModelSpec:
    """`config`'s model, with `mixer` in place of attention in the `recurrent` layers."""
    shape = with_attention(config, settings)
    spec = spec_of(shape) if isinstance(shape, GptConfig) else shape
    attention = replace(spec.layers[0].attention, gated=gated_attention)
    layers = (replace(spec.layers[0], mixer=mixer if each else attention) for each in recurrent)
    return replace(spec, layers=tuple(layers))
