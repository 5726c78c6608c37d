"""The one way from a route to the model."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from inkstream.chat.turn import Chat
from inkstream.engine.request import Submission
from inkstream.errors import RequestError
from inkstream.language_model import LanguageModel, Prompt
from inkstream.options import GenerateOptions
from inkstream_server.http.errors import HttpError
from inkstream_server.serving.job import EncodedPrompt, Job
from inkstream_server.serving.metrics import Metrics
from inkstream_server.serving.waker import Waker
from inkstream_server.settings import (
    MAX_SEQUENCES,
    Settings,
)

Result = TypeVar("Result")

LONGEST_INLINE_INPUT = 2048
"""In characters or tokens. Work on anything longer would pause the streams."""
ITEM_SIZE = 32
"""What a sequence or a message costs to handle, apart from its text, in the same unit."""
WATCHDOG_SECONDS = 1.0


class Service:
    """Made, used and closed on the event loop."""

    def __init__(self, model: LanguageModel, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.metrics = Metrics(model.engine)
        self._worker = ThreadPoolExecutor(1)  # one at a time, as tokenizing takes much memory
        self._compilers = ThreadPoolExecutor(2)  # of grammars, which no long prompt may hold up
        self._preparing = 0
        self._waker = Waker()
        self._draining = False
        self._jobs: set[Job] = set()
        self._drained = asyncio.Event()
        self._watchdog = asyncio.create_task(self._watch_engine())

    @cached_property
    def chat(self) -> Chat:
        """Made on first use, so that a model without a sound one still serves plain prompts."""
        return Chat(self.model.tokenizer, lengths=self.model.engine.lengths)

    async def prepare(self, request: Request, size: int, work: Callable[[], Result]) -> Result:
        """Do work that grows with an input's `size`, off the event loop if that is large."""
        job = Job(request.receive, self._waker, self._forget)
        try:
            return await self._run(job, self._worker_for(size), work)
        finally:
            job.cancel()

    async def start(
        self,
        request: Request,
        prompts: Sequence[Prompt],
        options: GenerateOptions,
        stream: bool,
        *,
        choices: int = 1,
        score_prompts: bool = False,
    ) -> Job:
        """Admit `choices` sequences of each prompt, in that order, or refuse them all.

        A refusal thus comes before a stream's first byte.
        """
        model, count = self.model, len(prompts) * choices
        self._check_count(count, "n" if choices > 1 else "prompt")
        self.check_open()
        model.engine.check_room(count, request.user)  # before any work is spent on it
        scope = request.user if self.settings.shares_prefixes else None
        job = request.state.job = Job(request.receive, self._waker, self._forget)
        self._jobs.add(job)

        def encode() -> list[list[int]]:
            encoded = [model.encode(prompt, options) for prompt in prompts]
            model.engine.lengths.check_work([len(ids) for ids in encoded] * choices, options)
            return encoded

        def submit() -> None:
            submissions, started = [], []
            for number, (ids, choice) in enumerate(product(encoded, range(choices))):
                started.append(EncodedPrompt(ids, []))
                on_token = partial(job.post, number) if stream else None
                on_prompt_token = started[-1].scores.append if score_prompts else None
                # Without a seed each choice draws its own, which then replays it alone.
                choice = 0 if options.seed is None else choice
                submissions.append(Submission(ids, on_token, on_prompt_token, choice))
            futures = model.engine.submit_all(
                submissions, options, client=request.user, cache_scope=scope
            )
            job.add(futures, started)

        try:
            overhead = count * ITEM_SIZE
            worker = self._worker_for(sum(map(len, prompts)) + overhead)
            encoded = await self._run(job, worker, encode)
            worker = self._worker_for(sum(map(len, encoded)) * choices + overhead)
            await self._run(job, self._compilers if options.constrained else worker, submit)
        except BaseException:
            job.cancel()
            raise
        return job

    def check_open(self) -> None:
        if self._draining:
            raise HttpError(503, "the server is shutting down")

    async def drain(self) -> None:
        """Refuse new work, give admitted work `drain_seconds`, and end the rest with an error."""
        self._draining = True
        if self._jobs:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), self.settings.drain_seconds)
        self.end_jobs()

    def end_jobs(self) -> None:
        for job in list(self._jobs):
            job.cancel(HttpError(503, "the server has shut down before the answer was complete"))

    def close(self) -> None:
        self._watchdog.cancel()
        self._worker.shutdown(cancel_futures=True)
        self._compilers.shutdown(cancel_futures=True)

    def _worker_for(self, size: int) -> Executor | None:
        return self._worker if size > LONGEST_INLINE_INPUT else None

    async def _run(self, job: Job, worker: Executor | None, work: Callable[[], Result]) -> Result:
        """What waits for a worker takes a place in the queue, and is skipped if its client goes."""
        if worker is None:
            return work()

        def work_if_wanted() -> Result:
            job.raise_if_cancelled()
            return work()

        self.model.engine.check_room(self._preparing + 1)
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(worker, work_if_wanted)
        finally:
            self._preparing -= 1

    def _forget(self, job: Job) -> None:
        self._jobs.discard(job)
        if self._draining and not self._jobs:
            self._drained.set()

    async def _watch_engine(self) -> None:
        engine, was_stuck = self.model.engine, False
        while not engine.failed:
            # Twice in a row, since a process that has been suspended looks stuck as it wakes.
            if was_stuck and engine.stuck:
                engine.abandon()
            was_stuck = engine.stuck
            await asyncio.sleep(WATCHDOG_SECONDS)

    def _check_count(self, sequences: int, param: str) -> None:
        """More than an idle engine admits is not worth a 429, as no later try can succeed."""
        engine, limit = self.model.engine, MAX_SEQUENCES
        if engine.max_queue is not None:
            limit = min(limit, engine.backend.capacity.max_batch + engine.max_queue)
        if sequences > limit:
            raise RequestError(
                f"the prompts times n make {sequences} sequences, and the limit is {limit}. "
                "Split the request",
                param,
            )


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    if request.method == "POST":
        service.check_open()
    return service


CurrentService = Annotated[Service, Depends(_service)]
