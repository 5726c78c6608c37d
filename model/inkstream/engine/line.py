"""The order in which unfinished sequences have a claim on seats and pages.

Clients take turns, and so do the requests of one client. So one request for many sequences has the
whole batch while it is alone, and a newcomer still comes near the front.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from inkstream.engine.sequence import Sequence

Item = TypeVar("Item")


def round_robin(queues: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """The first item of each queue, then the second of each, and so on. It reads no further."""
    begun: deque[Iterator[Item]] = deque()
    fresh = map(iter, queues)
    while (queue := next(fresh, None)) or (begun and (queue := begun.popleft())):
        for item in islice(queue, 1):
            yield item
            begun.append(queue)


class Line:
    def __init__(self) -> None:
        # Dicts serve as queues from which any member can leave at once.
        self._clients: dict[Hashable, dict[Hashable, dict[Sequence, None]]] = {}

    def join(self, sequence: Sequence) -> None:
        self._clients.setdefault(sequence.client, {}).setdefault(sequence.call, {})[sequence] = None

    def leave(self, sequence: Sequence, served: bool) -> None:
        """Once a sequence has been `served`, the rest of its call and its client go to the back."""
        calls = self._clients[sequence.client]
        del calls[sequence.call][sequence]
        _requeue(calls, sequence.call, served)
        _requeue(self._clients, sequence.client, served)

    def front(self, count: int) -> list[Sequence]:
        turns = (round_robin(calls.values()) for calls in self._clients.values())
        return list(islice(round_robin(turns), count))

    def call_size(self, sequence: Sequence) -> int:
        """How many sequences of the same call are unfinished."""
        return len(self._clients[sequence.client][sequence.call])


def _requeue(queues: dict[Hashable, Item], key: Hashable, to_the_back: bool) -> None:
    if not queues[key]:
        del queues[key]
    elif to_the_back:
        queues[key] = queues.pop(key)
