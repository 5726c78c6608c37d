"""What the engine asks of a back end: run one step over paged keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec import Struct

from inkstream.backends.cost import StepCost, WeightCost
from inkstream.errors import DeviceError
from inkstream.sampling.draw import Draw, Drawn

if TYPE_CHECKING:
    from torch import Tensor

PAGE_SIZE = 16
"""Positions in a page of the KV cache."""

MOST_DRAFTS = 7
"""A span may begin up to this many places before the end of the last one."""

MEBIBYTE = 2**20
SHARED_KV_BYTES = 1024 * MEBIBYTE
"""A host's default KV cache has this size, or one context and a batch's states if more."""


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


def pending_token(draw_index: int) -> int:
    """Stands for the token of the previous step's draw, while the host does not know it yet."""
    return -1 - draw_index


class Span(Struct, frozen=True, gc=False):
    """Consecutive tokens of one sequence. Each takes one row of the step."""

    tokens: list[int]
    """Ids. An asynchronous back end may also be given a `pending_token`."""
    start: int
    """The position of the first token."""
    pages: Sequence[int]
    """Position p lives in `pages[p // PAGE_SIZE]`. It changes once `launch` returns."""
    state: Sequence[int] = ()
    """The pages of the recurrent layers' state, which the span moves on. At 0 it starts blank."""
    rope_offset: int = 0
    """Position p turns by row `rope_offset + p` of RoPE's table."""


class PageCopy(NamedTuple):
    """All of `source` is read before any of `target` is written: the two may overlap."""

    source: list[int]
    target: list[int]


class Step(NamedTuple):
    """In each layer, all rows are stored before any attends: spans may share a new page."""

    spans: list[Span]
    drawn_rows: list[int]
    """The rows whose logits are wanted, in rising order."""
    draws: list[Draw]
    """One for each of `drawn_rows`. Their arrays change once `launch` returns."""
    copies: Sequence[PageCopy] = ()
    """Made in order, before anything else."""
    make_draws: Callable[[], None] | None = None
    """Fills in `draws`, and may wait for the step before. Only an asynchronous back end gets one,
    and calls it within `launch`, once it has queued the pass and has no more use for `spans`."""


@dataclass(frozen=True)
class Capacity:
    """How much a back end must hold and may use."""

    max_batch: int
    """The most spans in a step."""
    chunk_tokens: int
    """The most rows in a step, beyond one for each decoding sequence."""
    threads: int = 1
    kv_cache_mb: int | None = None
    cost: StepCost = field(default_factory=StepCost)
    spare_bytes: int = SHARED_KV_BYTES
    """The most that a host can spare for its KV cache."""
    state_pages: int = 0
    """What each running sequence holds for the state of the model's recurrent layers."""
    whole_spans: bool = False
    """Whether each sequence must be a single span, as in an encoder."""
    rope_switch: int = 0
    """The model's, which is also the `rope_offset` of any sequence that is longer."""
    scored_tokens: int | None = None
    """The most prompt tokens that a step scores, beyond one for each span. None is a chunk."""

    @property
    def max_draws(self) -> int:
        return self.max_batch + min(self.chunk_tokens, self.scored_tokens or self.chunk_tokens)

    @property
    def max_rows(self) -> int:
        return self.max_batch + self.chunk_tokens

    def pages(self, context: int, page_bytes: int, default_bytes: int | None = None) -> int:
        """The size of the KV pool: never more than a full batch of full contexts can use."""
        if default_bytes is None:
            wanted = pages_for(context) + self.max_batch * self.state_pages
            default_bytes = min(self.spare_bytes, max(SHARED_KV_BYTES, wanted * page_bytes))
        allowed = self.kv_cache_mb * MEBIBYTE if self.kv_cache_mb else default_bytes
        if allowed < (least := (1 + self.state_pages) * page_bytes):
            raise DeviceError(
                f"the KV cache needs at least {-(-least // MEBIBYTE)} MB for this model. "
                "Raise kv_cache_mb"
            )
        each = pages_for(context) + 2 * self.state_pages  # a state, and a snapshot of it
        return min(allowed // page_bytes, self.max_batch * each)


class Speculation(Protocol):
    """What a synchronous back end offers, if a step of a few rows takes little longer than one."""

    exact: WeightCost
    copy: WeightCost | None
    """Of a rougher copy of the weights, if there is one."""

    def draft(self, step: Step) -> list[tuple[int, float]]:
        """Run a step on the copy. Each draw gives a token, and its lead in logits over the next.

        The copy uses the same pages, so an exact step must go over its places again.
        """

    def redraw(self, index: int, draw: Draw) -> Drawn:
        """Draw again from the logits of one of the latest step's draws."""


class Backend(Protocol):
    name: str
    device: str
    precision: int
    context: int
    vocab_size: int
    capacity: Capacity
    pages: int
    asynchronous: bool
    """Whether `launch` returns while the step still runs, so that the next can be queued."""

    @property
    def speculation(self) -> Speculation | None: ...

    def launch(self, step: Step) -> Callable[[], list[Drawn]]:
        """Start a step. The function returned waits for it, and gives one result per draw."""

    def logits(self) -> "Tensor":
        """The float32 logits [draws, V] of the latest step, for measuring accuracy."""

    def close(self) -> None:
        """Release threads. No step may follow."""
