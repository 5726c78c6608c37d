"""What a `GptConfig` and a `ModelSpec` both say of a layer. Unlike the first, it needs no torch."""

from dataclasses import dataclass
from typing import Literal

NormKind = Literal["layer", "rms"]


@dataclass(frozen=True)
class RotaryScaling:
    """Llama 3's stretching of the slow rotary frequencies over a longer context."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int
