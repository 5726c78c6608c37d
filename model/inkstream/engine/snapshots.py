"""The prefix cache of a model with recurrent layers.

Such a sequence also holds a state, in pages of its own, which sums up all that it has computed.
It can skip a prefix only as far as a snapshot: a copy of the state at the end of a page, which is
published beside that page and evicted like any other.
"""

from collections.abc import Iterator
from itertools import takewhile

from inkstream.backends.interface import PAGE_SIZE, PageCopy, pages_for
from inkstream.engine.pages import PagePool
from inkstream.engine.paging import next_digests, publish_prefix, share_prefix
from inkstream.engine.sequence import Sequence

REWRITTEN_TOKENS = 8
"""How much of a prompt's end a chat template may render differently in the next turn."""
LEAST_SHARED_TOKENS = 64
"""A shorter prefix that two prompts share gets no snapshot of its own."""
PAGES_PER_SNAPSHOT_PAGE = 2
"""Snapshots along the way are this far apart, so that a large state makes few of them."""


class Snapshots:
    def __init__(self, pool: PagePool, state_pages: int) -> None:
        self._pool = pool
        self._state_pages = state_pages
        self._interval = PAGES_PER_SNAPSHOT_PAGE * state_pages * PAGE_SIZE

    def share_prefix(self, sequence: Sequence, within: int) -> None:
        """Skip to the last snapshot on the published pages. `prepare` must follow, or a restart."""
        pool = self._pool
        published = list(takewhile(pool.has, next_digests(sequence, within)))
        fork = place = (len(sequence.digests) + len(published)) * PAGE_SIZE
        for digest in reversed(published):
            if self._has(digest):
                sequence.snapshot = [pool.share(part) for part in self._parts(digest)]
                pool.release(sequence.snapshot)  # it is copied before anything can overwrite it
                share_prefix(pool, sequence, place)
                sequence.saved = place
                break
            place -= PAGE_SIZE
        if not sequence.state and sequence.cache_scope is not None:
            # Later prompts are likely to leave this one near its end, or where it left the others.
            end = (len(sequence.tokens) - REWRITTEN_TOKENS) // PAGE_SIZE * PAGE_SIZE
            shares_enough = sequence.computed + LEAST_SHARED_TOKENS <= fork < end
            sequence.stops = (fork, end) if shares_enough else (end,)

    def prepare(self, sequence: Sequence, copies: list[PageCopy]) -> None:
        """Before a span: restore the state from its snapshot, or take one that is due."""
        place = sequence.computed
        if sequence.snapshot:
            copies.append(PageCopy(sequence.snapshot, sequence.state))
            sequence.snapshot = []
        elif place in sequence.stops or place - sequence.saved >= self._interval:
            publish_prefix(self._pool, sequence, place)
            if 0 < place == len(sequence.digests) * PAGE_SIZE:
                self._save(sequence.state, sequence.digests[-1], copies)
                sequence.saved = place

    def due_at_page_end(self, sequence: Sequence) -> bool:
        """Whether a step should end with the sequence's last page, for the sake of a snapshot."""
        return pages_for(len(sequence.tokens)) * PAGE_SIZE - sequence.saved >= self._interval

    def _save(self, state: list[int], digest: bytes, copies: list[PageCopy]) -> None:
        pool = self._pool
        if pool.available >= len(state) and not self._has(digest):
            pages = [pool.allocate() for _ in state]
            for page, part in zip(pages, self._parts(digest), strict=True):
                pool.publish(page, part)
            pool.release(pages)
            copies.append(PageCopy(state, pages))

    def _has(self, digest: bytes) -> bool:
        return all(map(self._pool.has, self._parts(digest)))

    def _parts(self, digest: bytes) -> Iterator[bytes]:
        """What the pages of a snapshot are published under."""
        return (digest + index.to_bytes(4) for index in range(self._state_pages))
