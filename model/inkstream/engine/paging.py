"""A sequence's pages: how many it lacks, and which it can take from or give to the prefix cache."""

from inkstream.backends.interface import PAGE_SIZE, pages_for
from inkstream.engine.pages import PagePool, chain_digest
from inkstream.engine.sequence import Sequence


def missing_pages(sequence: Sequence) -> int:
    return pages_for(sequence.length - sequence.window_start) - len(sequence.pages)


def share_prefix(pool: PagePool, sequence: Sequence) -> None:
    """Skip past the pages that others have published, in place of any of its own."""
    # The token before the first target is always computed, since its logits are needed.
    while digest := _next_digest(sequence, sequence.target - 1):
        if (page := pool.share(digest)) is None:
            return
        own = slice(len(sequence.digests), len(sequence.digests) + 1)
        pool.release(sequence.pages[own])
        sequence.pages[own] = [page]
        sequence.digests.append(digest)
        sequence.computed = own.stop * PAGE_SIZE


def publish_prefix(pool: PagePool, sequence: Sequence, stop: int) -> None:
    """Offer every whole page of known tokens before place `stop`."""
    while digest := _next_digest(sequence, stop):
        pool.publish(sequence.pages[len(sequence.digests)], digest)
        sequence.digests.append(digest)


def _next_digest(sequence: Sequence, within: int) -> bytes | None:
    """The digest of the first page without one, if it is known and ends by place `within`."""
    stop = (len(sequence.digests) + 1) * PAGE_SIZE
    if sequence.cache_scope is None or stop > within or stop > len(sequence.tokens):
        return None
    previous = sequence.digests[-1] if sequence.digests else sequence.cache_scope
    return chain_digest(previous, sequence.tokens[stop - PAGE_SIZE : stop])
