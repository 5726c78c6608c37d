"""The engine's thread-safe front: it admits requests, and runs the step loop on its own thread."""

import logging
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from traceback import format_stack
from typing import Any

from inkstream.backends.interface import PAGE_SIZE, Backend
from inkstream.engine.embedding import EmbeddingCall, Embeddings
from inkstream.engine.faults import trace_of
from inkstream.engine.loop import StepLoop
from inkstream.engine.meter import ending_of
from inkstream.engine.request import BaseRequest, Call, OnToken, Request, Submission
from inkstream.errors import EngineError, QueueFullError
from inkstream.lengths import Lengths
from inkstream.memory import IDLE_SECONDS, release_free_memory
from inkstream.options import GenerateOptions
from inkstream.results import Completion
from inkstream.sampling.constraint import Constraint
from inkstream.sampling.grammar import constraint_for
from inkstream.sampling.rules import SamplingRules
from inkstream.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

STUCK_AFTER_SECONDS = 120.0
BUDGETS_IN_TIME = 100
"""A step of this many budgets ends well within that. An encoder's longest text may take more."""
EMBEDDING_SHARE = 4
"""A call's texts take at most one part in this many of the batch. That fills a step."""

_Request = BaseRequest[Any]


@dataclass(frozen=True)
class EngineStats:
    running: int
    waiting: int
    pages_used: int
    pages: int
    steps: int


class Engine:
    """Beyond a full batch, `max_queue` requests may wait. None sets no bound."""

    def __init__(self, backend: Backend, tokenizer: Tokenizer, max_queue: int | None = None):
        self.backend = backend
        self.tokenizer = tokenizer
        kv_tokens = (backend.pages - backend.capacity.state_pages) * PAGE_SIZE
        self.lengths = Lengths(backend.context, kv_tokens)
        self.max_queue = max_queue
        self._process = os.getpid()
        self._loop = StepLoop(backend)
        self.meter = self._loop.meter
        self.failed = False
        """Whether the engine has stopped for good without being asked to."""
        self._lock = threading.Lock()  # guards the two fields below, and the count of endings
        self._unfinished: dict[Future[Any], tuple[_Request, float]] = {}  # and its arrival
        self._stop_reason: str | None = None
        self._changed: SimpleQueue[_Request | None] = SimpleQueue()  # new or ended; None stops
        self._step_began: float | None = None
        cost, whole = backend.capacity.cost, backend.capacity.whole_spans * backend.context
        self.patience = max(1.0, cost.of_span(whole, whole, 0) / cost.budget / BUDGETS_IN_TIME)
        """How many times `STUCK_AFTER_SECONDS` a step may take."""
        self._thread = threading.Thread(target=self._run, name="inkstream-engine", daemon=True)
        self._thread.start()

    def submit(
        self,
        prompt: list[int],
        options: GenerateOptions,
        on_token: OnToken | None = None,
        **shared: Any,
    ) -> Future[Completion]:
        """`submit_all` for one sequence."""
        (future,) = self.submit_all([Submission(prompt, on_token)], options, **shared)
        return future

    def submit_all(
        self,
        submissions: Iterable[Submission],
        options: GenerateOptions,
        *,
        constraint: Constraint | None = None,
        client: Hashable = None,
        cache_scope: str | None = None,
    ) -> list[Future[Completion]]:
        """Queue all of these sequences, or refuse them all. Cancelling a future ends its work.

        A `constraint` takes the place of the options' own schema or regex. Each `client` gets an
        equal share of the machine. Calls with the same `cache_scope` reuse each other's prefixes.
        """
        self._require_own_process()
        tokenizer = self.tokenizer
        constraint = constraint or constraint_for(options, tokenizer)
        rules = SamplingRules(options, tokenizer.size, tokenizer.end_tokens, constraint)
        call = Call(rules, tokenizer, self.lengths, client, cache_scope)
        requests = [Request(submission, call) for submission in submissions]
        self._admit(requests, client)
        return [request.future for request in requests]

    def submit_texts(self, call: EmbeddingCall) -> Future[Embeddings]:
        """Queue an embedding model's work, or refuse it. Cancelling the future ends it."""
        self._require_own_process()
        count = max(1, self.backend.capacity.max_batch // EMBEDDING_SHARE)
        self._admit(call.start(count, partial(self._admit, has_room=True)), call.client)
        return call.future

    def check_room(self, sequences: int, client: Hashable = None) -> None:
        """Raise what `submit` would, if the engine cannot take this many more sequences now."""
        if self._stop_reason:
            raise EngineError(self._stop_reason)
        if self.max_queue is None:
            return
        places = self.backend.capacity.max_batch + self.max_queue
        if len(self._unfinished) + sequences <= places:
            return
        # A caller can see a result a moment before its request is forgotten.
        unfinished = self._unfinished.copy().values()
        held = Counter(each.sequence.client for each, _ in unfinished if not each.future.done())
        held[client] += sequences
        # One client cannot shut another out of its equal share, so the queue may run over.
        if held.total() > places and held[client] > places // len(held):
            raise QueueFullError(f"the queue is full at {self.max_queue}. Try again shortly")

    @property
    def healthy(self) -> bool:
        """Whether the engine is idle or making progress."""
        return self._stop_reason is None and not self.stuck

    @property
    def stuck(self) -> bool:
        began = self._step_began
        return began is not None and time.monotonic() - began > STUCK_AFTER_SECONDS * self.patience

    def abandon(self) -> None:
        """Give up on a stuck step: log where it stands, and fail every request."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        self._fail("is stuck", "".join(format_stack(frame)).rstrip() if frame else "")

    def stats(self) -> EngineStats:
        scheduler, pool = self._loop.scheduler, self._loop.scheduler.pool
        running = len(scheduler.running)
        waiting = max(0, len(self._unfinished) - running)
        used = pool.size - pool.available
        return EngineStats(running, waiting, used, pool.size, self._loop.steps)

    def close(self) -> None:
        """Fail whatever is unfinished, and end the engine's threads unless they are stuck."""
        if os.getpid() != self._process:
            return  # a forked child has none of the threads, and the requests are its parent's
        self._stop("the engine has been shut down")
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self.stuck:
                self._thread.join(timeout=1)

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:  # before any lock is touched
            raise EngineError("the model was loaded before this process forked. Load it again here")

    def _admit(
        self, requests: Sequence[_Request], client: Hashable = None, has_room: bool = False
    ) -> None:
        """With `has_room`, these take the places of others that have just ended."""
        with self._lock:
            if self._stop_reason or not has_room:
                self.check_room(len(requests), client)
            for request in requests:
                self._unfinished[request.future] = request, time.monotonic()
                self._changed.put(request)
        for request in requests:
            request.future.add_done_callback(self._forget)

    def _forget(self, future: Future[Any]) -> None:
        ending = ending_of(future)
        with self._lock:
            request, _ = self._unfinished.pop(future)
            self.meter.count_ending(ending, request.prompt_tokens, request.sequence.cached_tokens)
        self._changed.put(request)

    def _fail(self, state: str, trace: str) -> None:
        logger.error("The engine %s\n%s", state, trace)
        self.failed = True
        self._stop(f"the engine {state}: see the log")

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            unfinished = list(self._unfinished.values())
        self._changed.put(None)
        for request, _ in unfinished:
            request.fail(EngineError(self._stop_reason))

    def _run(self) -> None:
        try:
            while self._apply_changes():
                self._step_began = time.monotonic()
                self._loop.step()
                self._step_began = None
        except BaseException as error:
            self._fail("has failed", trace_of(error))
        finally:
            self.backend.close()

    def _apply_changes(self) -> bool:
        """Add and remove requests, sleeping while there are none. False means stop."""
        while self._loop.idle or not self._changed.empty():
            if not self._apply(self._next_change()):
                return False
        return True

    def _next_change(self) -> _Request | None:
        try:
            return self._changed.get(timeout=IDLE_SECONDS)
        except Empty:
            release_free_memory()
        return self._changed.get()

    def _apply(self, request: _Request | None) -> bool:
        if request is None:
            return False
        entry = self._unfinished.get(request.future)
        if entry is None or request.future.done():
            self._loop.remove(request)
        else:
            self._loop.add(*entry)
        return True
