"""Who holds which page of the KV cache.

A full page can be published under a digest of all the tokens up to its end. Other sequences then
share it, nobody writes to it again, and it outlives its holders until the pool needs the room.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain


def chain_digest(previous: bytes, tokens: list[int]) -> bytes:
    """A page's identity, from that of the page before it and its own tokens."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=20).digest()


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that unused memory stays untouched
        self._published: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # published, unheld, oldest first

    @property
    def available(self) -> int:
        """Pages that no sequence holds."""
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._published[self._digests.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a held page. It takes the place of an equal one that nobody holds."""
        if (equal := self._published.get(digest, page)) in self._idle:
            del self._idle[equal], self._published[digest], self._digests[equal]
            self._blank.append(equal)
        if digest not in self._published:
            self._published[digest] = page
            self._digests[page] = digest

    def has(self, digest: bytes) -> bool:
        return digest in self._published

    def share(self, digest: bytes) -> int:
        """Hold the page published under `digest`."""
        page = self._published[digest]
        self._holders[page] += 1
        self._idle.pop(page, None)
        return page

    def freed_by(self, holdings: Iterable[list[int]]) -> int:
        """How many pages would become available if all of these were released."""
        holders = Counter(chain.from_iterable(holdings))
        return sum(self._holders[page] == count for page, count in holders.items())

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: evicting an earlier page would strand all those after it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digests:
                self._idle[page] = None
            else:
                self._blank.append(page)
