"""The one way from a route to the model: defaults, admission, fair shares and shutdown."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from inkstream.chat.messages import ChatOptions, Message
from inkstream.chat.turn import Turn
from inkstream.errors import RequestError
from inkstream.language_model import LanguageModel, Prompt
from inkstream.options import GenerateOptions
from inkstream.sampling.constraint import Constraint
from inkstream_server.http.errors import HttpError
from inkstream_server.serving.chat_job import ChatJob
from inkstream_server.serving.defaults import Defaults, Given, Kind
from inkstream_server.serving.info import Info, describe
from inkstream_server.serving.job import ID_BYTES, Job, end_oversized
from inkstream_server.serving.metrics import Metrics
from inkstream_server.serving.waker import Waker
from inkstream_server.serving.workers import Workers
from inkstream_server.settings import MAX_SEQUENCES, Settings

Result = TypeVar("Result")

SEQUENCE_SIZE = 32
"""What a sequence costs to handle apart from its prompt, in characters or tokens."""
TEXT_BYTES = 16
"""What one byte of decoded text takes at most, as a string and as escaped JSON."""
WATCHDOG_SECONDS = 1.0


class Service:
    """Made, used and closed on the event loop.

    A call that returns a job has admitted all of its sequences, so a refusal always comes before
    a stream's first byte.
    """

    def __init__(self, model: LanguageModel, settings: Settings) -> None:
        self.name = model.name
        self.tokenizer = model.tokenizer
        self.settings = settings
        self.metrics = Metrics(model.engine)
        self._model = model
        self._engine = model.engine
        self._defaults = Defaults(model.card, settings.defaults)
        self._workers = Workers()
        self._preparing: Counter[str] = Counter()  # by API key
        self._waker = Waker()
        self._draining = False
        self._jobs: set[Job] = set()
        self._drained = asyncio.Event()
        self._watchdog = asyncio.create_task(self._watch())

    async def generate(
        self,
        request: Request,
        kind: Kind,
        prompts: Sequence[Prompt],
        given: Given,
        *,
        stream: bool,
        choices: int = 1,
        score_prompts: bool = False,
    ) -> Job:
        """Start `choices` sequences of each prompt, in that order."""
        options = self._defaults.options(kind, given)
        self._check_room(request, len(prompts) * choices, "n" if choices > 1 else "prompt")
        with self._starting(request) as job:
            size = sum(len(prompt) + SEQUENCE_SIZE for prompt in prompts)
            encoded = await self._run(
                job, size, lambda: [self._model.encode(prompt, options) for prompt in prompts]
            )
            job.plan(encoded, options, choices, score_prompts)
            await self._submit(job, stream)
            return job

    async def chat(
        self,
        request: Request,
        messages: Sequence[Message],
        chat_options: ChatOptions,
        given: Given,
        *,
        stream: bool,
        choices: int = 1,
    ) -> ChatJob:
        """Start `choices` answers to a conversation."""
        options = self._defaults.options("chat", given)
        self._check_room(request, choices, "n")
        with self._starting(request) as job:
            turn = await self._prepare_turn(job, messages, chat_options, options)
            job.plan([turn.prompt], options, choices)
            await self._submit(job, stream, turn.constraint)
            return ChatJob(job, turn)

    async def count_chat_tokens(
        self, request: Request, messages: Sequence[Message], chat_options: ChatOptions
    ) -> int:
        """The length of the prompt that `chat` would make, even if the context cannot hold it."""
        with closing(self._new_job(request)) as job:
            options = GenerateOptions(overflow="slide")
            return len((await self._prepare_turn(job, messages, chat_options, options)).prompt)

    async def tokenize(self, request: Request, text: str, add_special_tokens: bool) -> list[int]:
        with closing(self._new_job(request)) as job:
            encode = self.tokenizer.encode
            ids = await self._run(job, len(text), lambda: encode(text, add_special_tokens))
            job.lease.hold("answer", len(ids) * ID_BYTES)
            return ids

    async def detokenize(self, request: Request, ids: list[int]) -> str:
        def measure() -> int:
            self.tokenizer.check(ids, "tokens")
            return sum(map(len, map(self.tokenizer.token_bytes, ids)))

        with closing(self._new_job(request)) as job:
            size = await self._run(job, len(ids), measure)
            job.lease.hold("answer", size * TEXT_BYTES)
            return await self._run(job, size, lambda: self.tokenizer.decode(ids))

    def info(self) -> Info:
        return describe(self._model, self.settings, self._defaults)

    @property
    def failed(self) -> bool:
        """Whether the engine has stopped for good without being asked to."""
        return self._engine.failed

    def check_open(self) -> None:
        if self._draining:
            raise HttpError(503, "the server is shutting down")

    def check_health(self) -> None:
        self.check_open()
        if not self._engine.healthy:
            raise HttpError(503, "the engine has stopped or is stuck")

    async def drain(self) -> None:
        """Refuse new work, and wait until the rest has finished or `end_jobs` has ended it."""
        self._draining = True
        if self._jobs:
            await self._drained.wait()

    def end_jobs(self) -> None:
        for job in list(self._jobs):
            job.cancel(HttpError(503, "the server has shut down before the answer was complete"))

    def close(self) -> None:
        self._watchdog.cancel()
        self._workers.close()

    def _check_room(self, request: Request, sequences: int, param: str) -> None:
        """More than an idle engine admits is not worth a 429, as no later try can succeed."""
        engine, limit = self._engine, MAX_SEQUENCES
        if engine.max_queue is not None:
            limit = min(limit, engine.backend.capacity.max_batch + engine.max_queue)
        if sequences > limit:
            raise RequestError(
                f"the prompts times n make {sequences} sequences, and the limit is {limit}. "
                "Split the request",
                param,
            )
        engine.check_room(sequences, request.user)

    def _new_job(self, request: Request) -> Job:
        self.check_open()
        job = Job(request, self._waker, self._forget)
        self._jobs.add(job)
        return job

    @contextmanager
    def _starting(self, request: Request) -> Iterator[Job]:
        """A job that outlives the block, unless that fails."""
        job = request.state.job = self._new_job(request)
        try:
            yield job
        except BaseException:
            job.cancel()
            raise

    async def _prepare_turn(
        self,
        job: Job,
        messages: Sequence[Message],
        chat_options: ChatOptions,
        options: GenerateOptions,
    ) -> Turn:
        if self.tokenizer.chat_template is None:
            problem = "this model has no chat template. Use /v1/completions, or --chat-template"
            raise RequestError(problem, "messages")
        is_first = "chat_format" not in vars(self._model)
        has_grammar = bool(chat_options.tools) or chat_options.reasoning_budget is not None
        return await self._run(
            job,
            job.body_size,  # a template may write out any part of it
            lambda: self._model.chat_format.prepare(messages, chat_options, options),
            compiles=is_first or options.constrained or has_grammar,
        )

    async def _submit(self, job: Job, stream: bool, constraint: Constraint | None = None) -> None:
        engine, options = self._engine, job.options
        lengths = [len(prompt.ids) for prompt in job.prompts]
        engine.lengths.check_work(lengths, options)
        job.lease.hold("answer", job.answer_bytes)
        scope = job.key if self.settings.shares_prefixes else None

        def submit() -> None:
            submissions = job.submissions(stream)
            job.add(
                engine.submit_all(
                    submissions, options, constraint=constraint, client=job.key, cache_scope=scope
                )
            )

        size = sum(lengths) + len(lengths) * SEQUENCE_SIZE + len(options.logit_bias or ())
        if compiles := options.constrained and constraint is None:
            size = max(size, job.body_size)
        await self._run(job, size, submit, compiles)

    async def _run(
        self, job: Job, size: int, work: Callable[[], Result], compiles: bool = False
    ) -> Result:
        """What waits for a worker takes a place in the queue, and is skipped if its client goes."""
        if (lane := self._workers.lane_for(size, compiles)) is None:
            return work()

        def work_if_wanted() -> Result:
            job.raise_if_cancelled()
            return work()

        self._engine.check_room(self._preparing[job.key] + 1, job.key)
        self._preparing[job.key] += 1
        try:
            return await lane.run(job.key, work_if_wanted)
        finally:
            self._preparing[job.key] -= 1

    def _forget(self, job: Job) -> None:
        self._jobs.discard(job)
        if self._draining and not self._jobs:
            self._drained.set()

    async def _watch(self) -> None:
        engine, was_stuck = self._engine, False
        while not engine.failed:
            # Twice in a row, since a process that has been suspended looks stuck as it wakes.
            if was_stuck and engine.stuck:
                engine.abandon()
            was_stuck = engine.stuck
            end_oversized(self._jobs)
            await asyncio.sleep(WATCHDOG_SECONDS)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    if request.method == "POST":
        service.check_open()
    return service


CurrentService = Annotated[Service, Depends(_service)]
