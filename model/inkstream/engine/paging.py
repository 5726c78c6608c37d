"""A sequence's pages: how many it lacks, and which it can take from or give to the prefix cache."""

from array import array
from collections.abc import Iterator
from itertools import takewhile

from inkstream.backends.interface import PAGE_SIZE, pages_for
from inkstream.engine.pages import PagePool, chain_digest
from inkstream.engine.sequence import Sequence


def missing_pages(sequence: Sequence) -> int:
    return pages_for(sequence.length - sequence.window_start) - len(sequence.pages)


def share_prefix(pool: PagePool, sequence: Sequence, within: int) -> None:
    """Skip past the pages before place `within` that others have published, in place of its own."""
    for digest in takewhile(pool.has, next_digests(sequence, within)):
        page, own = pool.share(digest), slice(len(sequence.digests), len(sequence.digests) + 1)
        pool.release(sequence.pages[own])
        sequence.pages[own] = array("i", [page])
        sequence.digests.append(digest)
        sequence.computed = own.stop * PAGE_SIZE


def publish_prefix(pool: PagePool, sequence: Sequence, stop: int) -> None:
    """Offer every whole page of known tokens before place `stop`."""
    # Most steps fill no page.
    if sequence.cache_scope and stop >= (len(sequence.digests) + 1) * PAGE_SIZE:
        for digest in next_digests(sequence, stop):
            pool.publish(sequence.pages[len(sequence.digests)], digest)
            sequence.digests.append(digest)


def next_digests(sequence: Sequence, within: int) -> Iterator[bytes]:
    """The digests of the pages that have none yet, are known, and end by place `within`."""
    if sequence.cache_scope is None:
        return
    scope = sequence.cache_scope + b"long" * bool(sequence.rope_offset)
    digest = sequence.digests[-1] if sequence.digests else scope
    for page in range(len(sequence.digests), min(within, len(sequence.tokens)) // PAGE_SIZE):
        digest = chain_digest(digest, sequence.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE])
        yield digest
