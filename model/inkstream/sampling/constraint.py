"""What holds an answer to a form: a schema, a regex, or the markup of a tool call."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Matcher(Protocol):
    """Follows one sequence, on the engine's thread. An error fails that sequence alone."""

    @property
    def complete(self) -> bool:
        """Whether the answer is whole and nothing more can follow it."""

    def mask(self) -> NDArray[np.uint32] | None:
        """The tokens that may come next, as `Draw.mask` has them. None allows all."""

    def accept(self, token: int) -> None:
        """Note the token that was drawn, which may be an end token."""

    def fork(self) -> "Matcher | None":
        """A copy for drafts to follow, or None to leave them free. It need not be faithful."""


class Constraint(Protocol):
    """Compiled once for a request, and shared by its sequences."""

    def start(self) -> Matcher:
        """Called on the engine's thread when a sequence first draws, so it must be quick."""
