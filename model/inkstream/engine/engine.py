"""The engine's thread-safe front: it admits requests, and runs the step loop on its own thread."""

import logging
import os
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from traceback import format_stack

from inkstream.backends.interface import PAGE_SIZE, Backend
from inkstream.engine.faults import trace_of
from inkstream.engine.loop import StepLoop
from inkstream.engine.meter import ending_of
from inkstream.engine.request import OnToken, Request
from inkstream.errors import EngineError, QueueFullError, RequestError
from inkstream.options import GenerateOptions
from inkstream.results import Completion
from inkstream.sampling.constraint import Constraint
from inkstream.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

STUCK_AFTER_SECONDS = 120.0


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
        self.context = backend.context
        self.longest_sequence = backend.pages * PAGE_SIZE + 1
        """The most tokens that the KV pool can serve. The last is sampled but never computed."""
        self.max_queue = max_queue
        self._process = os.getpid()
        self._loop = StepLoop(backend)
        self.meter = self._loop.meter
        self.failed = False
        """Whether the engine has stopped for good without being asked to."""
        self._lock = threading.Lock()  # guards the two fields below, and the count of endings
        self._unfinished: dict[Request, float] = {}  # with the time at which each was submitted
        self._stop_reason: str | None = None
        self._changed: SimpleQueue[Request | None] = SimpleQueue()  # new or ended; None stops
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._run, name="inkstream-engine", daemon=True)
        self._thread.start()

    def submit(
        self,
        prompt: list[int],
        options: GenerateOptions,
        on_token: OnToken | None = None,
        *,
        on_prompt_token: OnToken | None = None,
        choice: int = 0,
        cache_scope: str | None = None,
        constraint: Constraint | None = None,
    ) -> Future[Completion]:
        """Queue a request, or refuse it at once. Cancelling the future ends its work.

        `on_prompt_token` gets each prompt token after the first, with its log-probability.
        Requests that differ only in `choice` are independent samples of one seed.
        Requests with the same `cache_scope` reuse each other's prefixes.
        A `constraint` takes the place of the options' own schema or regex.
        """
        self._check(prompt, options, scored=on_prompt_token is not None)
        request = Request(
            prompt,
            options,
            self.tokenizer,
            self.context,
            on_token=on_token,
            on_prompt_token=on_prompt_token,
            choice=choice,
            cache_scope=cache_scope,
            constraint=constraint,
        )
        with self._lock:
            self.check_room(1)
            self._unfinished[request] = time.monotonic()
            self._changed.put(request)
        prompt_tokens = len(prompt)
        request.future.add_done_callback(lambda _: self._forget(request, prompt_tokens))
        return request.future

    def check_room(self, requests: int) -> None:
        """Raise what `submit` would, if the engine cannot take this many more requests now."""
        if self._stop_reason:
            raise EngineError(self._stop_reason)
        if os.getpid() != self._process:
            raise EngineError("an engine's threads do not survive a fork. Load the model after it")
        queued = len(self._unfinished) + requests - self.backend.capacity.max_batch
        if self.max_queue is not None and queued > self.max_queue:
            raise QueueFullError(f"the queue is full at {self.max_queue}. Try again shortly")

    @property
    def healthy(self) -> bool:
        """Whether the engine is idle or making progress."""
        return self._stop_reason is None and not self.stuck

    @property
    def stuck(self) -> bool:
        began = self._step_began
        return began is not None and time.monotonic() - began > STUCK_AFTER_SECONDS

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
        self._stop("the engine has been shut down")
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self.stuck:
                self._thread.join(timeout=1)

    def _check(self, prompt: list[int], options: GenerateOptions, scored: bool) -> None:
        if not prompt:
            raise RequestError("prompt is empty, and this model has no token to start on", "prompt")
        options.check_fit(len(prompt), self.context)
        self.tokenizer.check(prompt, "prompt")
        if scored and len(prompt) > self.context:
            raise RequestError(
                f"prompt is too long to score: {len(prompt)} tokens, "
                f"and the context holds {self.context}",
                "prompt",
            )
        length = min(self.context + 1, len(prompt) + max(1, options.max_new_tokens))
        if length > self.longest_sequence:
            room = self.longest_sequence - 1
            raise RequestError(
                f"the prompt and max_new_tokens need {length - 1} tokens of KV cache, which holds "
                f"{room}. Ask for less, or raise --kv-cache-mb",
                "prompt" if len(prompt) > room else "max_new_tokens",
            )

    def _forget(self, request: Request, prompt_tokens: int) -> None:
        ending = ending_of(request.future)
        with self._lock:
            del self._unfinished[request]
            self.meter.count_ending(ending, prompt_tokens, request.sequence.cached_tokens)
        self._changed.put(request)

    def _fail(self, state: str, trace: str) -> None:
        logger.error("The engine %s\n%s", state, trace)
        self.failed = True
        self._stop(f"the engine {state}: see the server's log")

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            unfinished = list(self._unfinished)
        self._changed.put(None)
        for request in unfinished:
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
            if (request := self._changed.get()) is None:
                return False
            submitted_at = self._unfinished.get(request)
            if submitted_at is None or request.future.done():
                self._loop.remove(request)
            else:
                self._loop.add(request, submitted_at)
        return True
