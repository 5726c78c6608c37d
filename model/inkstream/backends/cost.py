"""What a step costs, in multiply-adds, so that its size can follow the model and the context.

A budget that is counted and not timed makes scheduling the same on every run.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from inkstream.spec import AttentionSpec, DeltaRuleSpec, LayerSpec, ModelSpec

ATTENTION_OVERHEAD = 1.6
"""How much longer a multiply-add takes in attention than in a matrix product."""
READ_COST = 10
"""The multiply-adds that take as long as reading one key or value from memory."""
STATE_COST = 8
"""The multiply-adds that take as long as moving on one number of a delta rule's state."""
FEWEST_ROWS = 32
"""With fewer rows than this, a step would spend much of its time waiting for the weights.

So every budget pays for this many to decode at a `SHORT_CONTEXT`, with the head and attention.
"""
SHORT_CONTEXT = 256


class WeightCost(NamedTuple):
    """What one weight costs a step in some format, in multiply-adds of 16 bits."""

    read: float
    row: float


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
    windows: tuple[tuple[int, int, int], ...] = ()
    """Each sliding window's length, with its layers' shares of `attend` and of `read`."""

    @classmethod
    def of(cls, spec: ModelSpec, budget: int) -> Self:
        row = sum(_weights(layer, spec.dimension) for layer in spec.layers)
        if spec.layer_inputs:
            row += 3 * len(spec.layers) * spec.layer_inputs.width * spec.dimension
        mixers = spec.attentions
        windows = tuple(
            (window, *_attention([each for each in mixers if each.window == window]))
            for window in {each.window for each in mixers if each.window}
        )
        draw = spec.vocab_size * spec.dimension
        cost = cls(budget, row, draw, *_attention(mixers), windows)
        return replace(cost, budget=max(budget, FEWEST_ROWS * cost.of_span(SHORT_CONTEXT, 1, 1)))

    def of_span(self, position: int, rows: int, draws: int) -> int:
        cost = position * (self.read + rows * self.attend) + rows * self.row + draws * self.draw
        for window, attend, read in self.windows:
            cost -= max(0, position - window) * (read + rows * attend)
        return cost

    def rows_within(self, budget: int, position: int, drawn: bool) -> int:
        """The longest span from `position` that `budget` pays for. `drawn` is for every row."""
        reading = self.of_span(position, 0, 0)
        return (budget - reading) // (self.of_span(position, 1, drawn) - reading)


def _attention(mixers: list[AttentionSpec]) -> tuple[int, int]:
    attend = ATTENTION_OVERHEAD * sum(2 * each.heads * each.head_size for each in mixers)
    return int(attend), READ_COST * sum(2 * each.key_heads * each.head_size for each in mixers)


def _weights(layer: LayerSpec, dimension: int) -> int:
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, AttentionSpec):
        heads = (1 + mixer.gated + mixer.projection) * mixer.heads + 2 * mixer.stored_heads
        width = heads * mixer.head_size
    else:
        width = mixer.input_width + mixer.width
    state = mixer.key_size * mixer.width if isinstance(mixer, DeltaRuleSpec) else 0
    return dimension * (width + (2 + mlp.gated) * mlp.width) + STATE_COST * state
