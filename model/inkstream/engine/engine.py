"""The engine's thread-safe front: it admits requests, and runs the step loop on its own thread."""

import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from inkstream.backends.interface import PAGE_SIZE, Backend
from inkstream.engine.loop import StepLoop
from inkstream.engine.request import OnToken, Request
from inkstream.errors import EngineError, QueueFullError, RequestError
from inkstream.options import GenerateOptions
from inkstream.results import Completion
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
        self.context = backend.config.max_positions
        self.max_queue = max_queue
        self._loop = StepLoop(backend)
        self._lock = threading.Lock()  # guards the two fields below
        self._unfinished: set[Request] = set()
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
    ) -> Future[Completion]:
        """Queue a request, or refuse it at once. Cancelling the future ends its work.

        `on_prompt_token` gets each prompt token after the first, with its log-probability.
        Requests that differ only in `choice` are independent samples of one seed.
        Requests with the same `cache_scope` reuse each other's prefixes.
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
        )
        with self._lock:
            if self._stop_reason:
                raise EngineError(self._stop_reason)
            queued = len(self._unfinished) - self.backend.capacity.max_batch
            if self.max_queue is not None and queued >= self.max_queue:
                raise QueueFullError(f"the queue is full at {self.max_queue}. Try again shortly")
            self._unfinished.add(request)
            self._changed.put(request)
        request.future.add_done_callback(lambda _: self._forget(request))
        return request.future

    @property
    def healthy(self) -> bool:
        """Whether the engine is idle or making progress."""
        began = self._step_began
        stuck = began is not None and time.monotonic() - began > STUCK_AFTER_SECONDS
        return self._stop_reason is None and not stuck

    def stats(self) -> EngineStats:
        scheduler, pool = self._loop.scheduler, self._loop.scheduler.pool
        running = len(scheduler.running)
        waiting = max(0, len(self._unfinished) - running)
        used = pool.size - pool.available
        return EngineStats(running, waiting, used, pool.size, self._loop.steps)

    def close(self) -> None:
        """Fail whatever is unfinished, and end the engine's threads."""
        self._stop("the engine has been shut down")
        if threading.current_thread() is not self._thread:
            self._thread.join()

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
        # The last token is sampled but never computed.
        positions = min(self.context, len(prompt) + max(0, options.max_new_tokens - 1))
        if positions > (room := self.backend.pages * PAGE_SIZE):
            raise RequestError(
                f"the prompt and max_new_tokens need {positions} tokens of KV cache, which holds "
                f"{room}. Ask for less, or raise --kv-cache-mb",
                "prompt" if len(prompt) > room else "max_new_tokens",
            )

    def _forget(self, request: Request) -> None:
        with self._lock:
            self._unfinished.discard(request)
        self._changed.put(request)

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
        except BaseException:
            logger.exception("The engine has failed")
            self._stop("the engine has failed: see the server's log")
        finally:
            self.backend.close()

    def _apply_changes(self) -> bool:
        """Add and remove requests, sleeping while there are none. False means stop."""
        while self._loop.idle or not self._changed.empty():
            if (request := self._changed.get()) is None:
                return False
            if request.future.done():
                self._loop.remove(request)
            else:
                self._loop.add(request)
        return True
