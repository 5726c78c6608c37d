"""The standard loads. All stream at temperature 0.8 with top-k 40, past the end-of-text token."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics

from inkstream.errors import InkstreamError

SAMPLING = {"temperature": 0.8, "top_k": 40, "ignore_eos": True}
MOST_CHARACTERS = 1_000_000
QUESTION = 0


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: int
    """`QUESTION` for an everyday question, of whatever length."""
    new_tokens: int
    shared_tokens: int = 0
    """A beginning that all prompts have in common, before their own tokens."""

    def prompts(self, text: list[int], seed: str | None = None) -> list[list[int]]:
        """Fresh cuts from a tokenized text, so that no earlier run has cached them."""
        if len(text) < 10 * (self.shared_tokens + self.prompt_tokens):
            raise InkstreamError(
                f"{len(text)} tokens are too few to cut prompts from. Use more text"
            )

        chance = random.Random(seed)

        def cut(length: int) -> list[int]:
            start = chance.randrange(len(text) - length)
            return text[start : start + length]

        shared = cut(self.shared_tokens)
        return [shared + cut(self.prompt_tokens) for _ in range(self.requests)]


WORKLOADS = {
    "chat": Workload(clients=1, requests=3, prompt_tokens=QUESTION, new_tokens=96),
    "solo": Workload(clients=1, requests=4, prompt_tokens=32, new_tokens=128),
    "crowd": Workload(clients=32, requests=32, prompt_tokens=64, new_tokens=128),
    "long": Workload(clients=1, requests=4, prompt_tokens=896, new_tokens=16),
    "prefix": Workload(clients=16, requests=32, prompt_tokens=32, new_tokens=32, shared_tokens=512),
}
SMALL_WORKLOADS = {
    "chat": WORKLOADS["chat"],
    "solo": WORKLOADS["solo"],
    "crowd": Workload(clients=16, requests=16, prompt_tokens=32, new_tokens=32),
    "long": replace(WORKLOADS["long"], requests=1),
}
"""For models of a billion parameters or more, on which the others take minutes."""
WARM_UP = Workload(clients=1, requests=1, prompt_tokens=8, new_tokens=8)


def read_corpus(path: Path | None) -> str:
    """Real text to cut prompts from: a file, or else the manual that comes with Python."""
    if path is None:
        return " ".join(" ".join(topics.values()).split())
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MOST_CHARACTERS)
    except (OSError, UnicodeError) as error:
        raise InkstreamError(f"cannot read {path} as UTF-8 text: {error}") from error
