"""What a step costs, in multiply-adds, so that its size can follow the model and the context.

A budget that is counted and not timed makes scheduling the same on every run.
"""

from dataclasses import dataclass
from typing import Self

from inkstream.spec import LayerSpec, ModelSpec

ATTENTION_OVERHEAD = 1.6
"""How much longer a multiply-add takes in attention than in a matrix product."""
READ_COST = 10
"""The multiply-adds that take as long as reading one key or value from memory."""
FEWEST_ROWS = 32
"""With fewer rows than this, a step would spend much of its time waiting for the weights."""


@dataclass(frozen=True)
class StepCost:
    """With the defaults, everything is free and only `Capacity` bounds a step."""

    budget: int = 2**62
    row: int = 1
    draw: int = 0
    attend: int = 0
    """For each row and each position that it sees."""
    read: int = 0
    """For each position that a span sees, however many rows it has."""

    @classmethod
    def of(cls, spec: ModelSpec, budget: int) -> Self:
        row = sum(_weights(layer, spec.dimension) for layer in spec.layers)
        mixers = [layer.mixer for layer in spec.layers]
        attend = ATTENTION_OVERHEAD * sum(2 * each.heads * each.head_size for each in mixers)
        read = READ_COST * sum(2 * each.key_heads * each.head_size for each in mixers)
        draw = spec.vocab_size * spec.dimension
        return cls(max(budget, FEWEST_ROWS * row), row, draw, int(attend), read)

    def of_span(self, position: int, rows: int, draws: int) -> int:
        per_row = self.row + position * self.attend
        return position * self.read + rows * per_row + draws * self.draw

    def rows_within(self, budget: int, position: int, drawn: bool) -> int:
        """The longest span from `position` that `budget` pays for. `drawn` is for every row."""
        per_row = self.row + position * self.attend + drawn * self.draw
        return (budget - position * self.read) // per_row


def _weights(layer: LayerSpec, dimension: int) -> int:
    mixer, mlp = layer.mixer, layer.mlp
    heads = (1 + mixer.projection) * mixer.heads + 2 * mixer.key_heads
    return dimension * (heads * mixer.head_size + (2 + mlp.gated) * mlp.width)
