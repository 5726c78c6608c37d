"""A sequence as the scheduler sees it: tokens, and how far the work on them has come.

The pages hold the keys and values of places `window_start` to `computed`. Prefill, decoding, prefix
hits, preemption, `use_cache=False` and the sliding window all just move those two numbers. A
model with recurrent layers also has a state, which stands at `computed`.
"""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from inkstream.backends.interface import Span


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt and the tokens drawn since. Only `settle` adds to it, and nothing is taken."""
    limit: int
    """The number of tokens at which it ends."""
    target: int
    """The next token to draw. Below `len(tokens)`, the prompt's own tokens are being scored."""
    use_cache: bool = True
    cache_scope: bytes | None = None
    """Sequences of one scope share equal prefixes. None shares nothing."""
    client: Hashable = None
    call: Hashable = field(default_factory=object)
    """The machine is shared fairly between clients, and between the calls of each."""

    drafts: list[int] = field(default_factory=list)
    """Unverified tokens for the places after `tokens`."""
    pending: list[int] = field(default_factory=list)
    """For the places after those, the `pending_token` of each draw that is under way."""
    window_start: int = 0
    computed: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    """An array, so that a back end can copy it at once, however long it is."""
    digests: list[bytes] = field(default_factory=list)
    """Of the leading pages that have been shared or published."""
    cached_tokens: int | None = None
    """How much of the prompt was found in the prefix cache, once the sequence has started."""
    expected_hit: int = 0
    """Until then, how much of it the cache had on its arrival."""
    arrival: int = 0
    turn: int = 0
    """When it arrived or last drew a token. Both are on the scheduler's counter."""

    rope_switch: int = 0
    """If not 0, a longer window is computed whole with LongRoPE's long frequencies."""
    rope_offset: int = 0
    """What its pages were computed with: 0, or `rope_switch` for the long frequencies."""

    state: list[int] = field(default_factory=list)
    """The pages of its state, while it runs."""
    snapshot: list[int] = field(default_factory=list)
    """After a prefix hit, the pages that the state has yet to be copied from."""
    stops: tuple[int, ...] = ()
    """The places at which a span must end, so that a snapshot can be taken there."""
    saved: int = 0
    """The place of its latest snapshot."""

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.drafts) + len(self.pending)

    @property
    def position(self) -> int:
        """Of the next token to compute, within the window."""
        return self.computed - self.window_start

    @property
    def prefilling(self) -> bool:
        """Whether more is left to compute than the newest token and its drafts."""
        return self.computed + 1 < len(self.tokens) + len(self.pending)

    @property
    def finished(self) -> bool:
        return self.target >= self.limit

    @property
    def outgrew_rope(self) -> bool:
        """Whether its pages have the short frequencies, and its next token needs the long ones."""
        return self.rope_offset < self.rope_switch < self.length - self.window_start

    def span(self, start: int, stop: int) -> Span:
        """What a step is given for the places from `start` to `stop`."""
        tokens, known = self.tokens[start:stop], len(self.tokens)
        if stop > known:
            tokens += (self.drafts + self.pending)[max(0, start - known) :]
        return Span(tokens, start - self.window_start, self.pages, self.state, self.rope_offset)

    def next_stop(self) -> int:
        """The furthest place that its next span may reach."""
        return next((stop for stop in self.stops if stop > self.computed), self.length)

    def restart(self, context: int) -> None:
        """Forget what was computed, and keep the newest tokens that fit the context."""
        self.drafts.clear()
        self.window_start = self.computed = max(0, self.length - context)
        self.rope_offset = self.rope_switch if min(self.length, context) > self.rope_switch else 0
        self.digests.clear()
        self.snapshot, self.saved = [], 0

    def expect(self, pending_token: int, context: int) -> None:
        """Hold the next place for a draw that has been planned."""
        self.pending.append(pending_token)
        if not self.use_cache or self.length > context:
            self.restart(context)

    def settle(self, token: int) -> None:
        """Add a drawn token. If the draft for its place was wrong, all work after it is void."""
        if not self.drafts:
            del self.pending[0]
        elif self.drafts.pop(0) != token:
            self.drafts, self.pending = [], []
            self.computed, self.target = len(self.tokens), len(self.tokens) + 1
        self.tokens.append(token)
