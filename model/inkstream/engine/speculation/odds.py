"""How often each kind of guess has been right lately."""

from bisect import bisect
from collections.abc import Hashable

from inkstream.engine.speculation.lookup import MATCH_LENGTHS

Kind = Hashable

COPY = "copy"
"""Any guess of the 4-bit copy, before its margin is known."""
FORCED = "forced"
HINT = "hint"
MARGINS = (0.1, 0.25, 0.5, 1.0, 1.5, 2.5)


def ngram_kind(length: int) -> Kind:
    return "ngram", length


def margin_kind(margin: float) -> Kind:
    """The copy's guesses, by how far they led the runner-up in logits."""
    return "margin", bisect(MARGINS, margin)


PRIORS: dict[Kind, float] = {
    COPY: 0.85,
    FORCED: 0.95,
    HINT: 0.3,
    **dict(zip(map(ngram_kind, MATCH_LENGTHS), (0.2, 0.4, 0.65, 0.85), strict=True)),
    **dict(zip(map(margin_kind, (0, *MARGINS)), (0.5, 0.6, 0.7, 0.85, 0.95, 0.98, 1), strict=True)),
}

SHARED_MEMORY, OWN_MEMORY = 200, 25
"""About how many guesses the odds of all sequences remember, and those of one."""
PRIOR_WEIGHT = 10
"""How many guesses a prior counts for."""


class Odds:
    """Those of one sequence start as the `shared` odds of all, which learn along with them."""

    def __init__(self, shared: "Odds | None" = None) -> None:
        self._shared = shared
        self._memory = OWN_MEMORY if shared else SHARED_MEMORY
        self.of: dict[Kind, float] = dict(shared.of if shared else PRIORS)
        self._seen = dict.fromkeys(PRIORS, OWN_MEMORY if shared else PRIOR_WEIGHT)

    def learn(self, kind: Kind, outcome: float) -> None:
        seen = self._seen[kind] = min(self._memory, self._seen[kind] + 1)
        self.of[kind] += (outcome - self.of[kind]) / seen
        if self._shared:
            self._shared.learn(kind, outcome)
