"""A sequence as the scheduler sees it: tokens, and how far the work on them has come.

The pages hold the keys and values of `tokens[window_start:computed]`. Prefill, decoding, prefix
hits, preemption, `use_cache=False` and the sliding window all just move those two numbers.
"""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    limit: int
    """The number of tokens at which it ends."""
    target: int
    """The next token to draw. Below `len(tokens)`, the prompt's own tokens are being scored."""
    use_cache: bool = True
    cache_scope: bytes | None = None
    """Sequences of one scope share equal prefixes. None shares nothing."""
    guessable: bool = False
    """Whether a draw can be made before the token ahead of it is known."""

    window_start: int = 0
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """Of the leading pages that have been shared or published."""
    cached_tokens: int | None = None
    """How much of the prompt was found in the prefix cache, once the sequence has started."""
    hints: dict[int, int] = field(default_factory=dict)
    """By place, the tokens that were drawn after wrong guesses."""
    turn: int = 0
    """Among sequences with many tokens to compute, the lowest turn goes first."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def finished(self) -> bool:
        return self.target >= self.limit

    def restart(self, context: int) -> None:
        """Forget what was computed, and keep the newest tokens that fit the context."""
        self.window_start = self.computed = max(0, len(self.tokens) - context)
        self.digests.clear()

    def append(self, token: int, context: int) -> None:
        self.tokens.append(token)
        if not self.use_cache or len(self.tokens) > context:
            self.restart(context)

    def settle(self, place: int, token: int) -> None:
        """Put a drawn token in its place. If a guess there was wrong, all after it goes."""
        if self.tokens[place] >= 0 and self.tokens[place] != token:
            del self.tokens[place + 1 :]
            self.computed, self.target = place, place + 1
        self.tokens[place] = token
        self.hints.pop(place, None)
