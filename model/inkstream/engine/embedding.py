"""Texts to embed, as the engine runs them: each is a sequence that ends at its first draw."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from inkstream.backends.pooling import Floats
from inkstream.engine.request import BaseRequest, scope_digest
from inkstream.engine.sequence import Sequence
from inkstream.errors import VectorError
from inkstream.sampling.draw import Draw, Drawn

_NO_TOKEN_WANTED = Draw(vocabulary=1)


@dataclass(slots=True)
class Embeddings:
    vectors: Floats
    """[texts, dimensions]"""
    prompt_tokens: int


class TextRequest(BaseRequest[Floats]):
    def draw(self, place: int) -> Draw:
        return _NO_TOKEN_WANTED

    def accept(self, place: int, drawn: Drawn) -> None:
        assert drawn.vector is not None
        if not np.isfinite(drawn.vector).all():
            raise VectorError
        self._succeed(drawn.vector)


class EmbeddingCall:
    """Any number of texts behind one future.

    Only a few are in the engine at a time, and each that ends makes way for the next. So a large
    call neither fills the queue nor slows the scheduler.
    """

    def __init__(
        self,
        texts: list[list[int]],
        dimensions: int,
        finish: Callable[[Floats], Floats],
        client: Hashable,
        cache_scope: str | None,
    ) -> None:
        """`finish` turns a text's pooled rows into its vector."""
        self.future: Future[Embeddings] = Future()
        self.client = client
        self._finish = finish
        self._scope = None if cache_scope is None else scope_digest(cache_scope)
        self._unstarted = enumerate(texts)
        self._unfinished = len(texts)
        self._started: set[Future[Floats]] = set()
        vectors = np.empty((len(texts), dimensions), np.float32)
        self._result = Embeddings(vectors, sum(map(len, texts)))
        self._admit: Callable[[list[TextRequest]], None] | None = None

    def start(self, count: int, admit: Callable[[list[TextRequest]], None]) -> list[TextRequest]:
        """The first `count` requests. `admit` will be given each of the others in its turn."""
        self._admit = admit
        self.future.add_done_callback(partial(_cancel_all, self._started))
        if not self._unfinished:
            self.future.set_result(self._result)
        return self._next_requests(count)

    def _next_requests(self, count: int) -> list[TextRequest]:
        requests = []
        for index, ids in islice(self._unstarted, count):
            sequence = Sequence(list(ids), len(ids) + 1, len(ids), cache_scope=self._scope)
            sequence.client, sequence.call = self.client, self
            request = TextRequest(sequence)
            self._started.add(request.future)
            request.future.add_done_callback(partial(self._collect, index))
            requests.append(request)
        return requests

    def _collect(self, index: int, text: Future[Floats]) -> None:
        """Only the engine's thread brings a result. Any thread may bring a failure."""
        self._started.discard(text)
        if self.future.done():
            return
        with suppress(InvalidStateError):  # cancelled meanwhile
            try:
                self._result.vectors[index] = self._finish(text.result())
                self._unfinished -= 1
                if not self._unfinished:
                    self.future.set_result(self._result)
                elif self._admit:
                    self._admit(self._next_requests(1))
            except Exception as error:
                self.future.set_exception(error)


def _cancel_all(texts: set[Future[Floats]], _: object) -> None:
    for text in texts.copy():
        text.cancel()
