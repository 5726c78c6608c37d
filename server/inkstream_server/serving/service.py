"""The one way from a route to a model: defaults, admission and fair shares."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from fastapi import Request

from inkstream.chat.messages import ChatOptions, Message
from inkstream.chat.turn import Turn
from inkstream.embedding import EmbedOptions
from inkstream.engine.embedding import Embeddings
from inkstream.errors import RequestError
from inkstream.language_model import LanguageModel, Prompt
from inkstream.options import GenerateOptions
from inkstream.sampling.constraint import Constraint
from inkstream_server.serving.chat_job import ChatJob
from inkstream_server.serving.defaults import Defaults, Given, Kind
from inkstream_server.serving.embedding_job import EmbeddingJob
from inkstream_server.serving.generation_job import GenerationJob
from inkstream_server.serving.info import Task
from inkstream_server.serving.job import ID_BYTES, Job
from inkstream_server.serving.jobs import Jobs
from inkstream_server.settings import MAX_SEQUENCES, Settings

Result = TypeVar("Result")

SEQUENCE_SIZE = 32
"""What a sequence costs to handle apart from its prompt, in characters or tokens."""
TEXT_BYTES = 16
"""What one byte of decoded text takes at most, as a string and as escaped JSON."""


class Service:
    """Used on the event loop, for the `tasks` that its model can do.

    A call that returns a job has admitted all of its sequences, so a refusal always comes before
    a stream's first byte.
    """

    def __init__(self, name: str, model: LanguageModel, settings: Settings, jobs: Jobs) -> None:
        self.name = name
        self.model = model
        self.tokenizer = model.tokenizer
        self.defaults = Defaults(model.card, settings.defaults)
        self._settings = settings
        self._engine = model.engine
        self._jobs = jobs
        self._preparing: Counter[str] = Counter()  # by API key

    @property
    def tasks(self) -> list[Task]:
        if self.model.job == "embed":
            return ["embed"]
        return ["generate"] if self.tokenizer.chat_template is None else ["generate", "chat"]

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
    ) -> GenerationJob:
        """Start `choices` sequences of each prompt, in that order."""
        options = self.defaults.options(kind, given)
        self._check_room(request, len(prompts) * choices, "n" if choices > 1 else "prompt")
        with self._jobs.starting(GenerationJob, request) as job:
            size = sum(len(prompt) + SEQUENCE_SIZE for prompt in prompts)
            encoded = await self._run(
                job, size, lambda: [self.model.encode(prompt, options) for prompt in prompts]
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
        options = self.defaults.options("chat", given)
        self._check_room(request, choices, "n")
        with self._jobs.starting(GenerationJob, request) as job:
            turn = await self._prepare_turn(job, messages, chat_options, options)
            job.plan([turn.prompt], options, choices)
            await self._submit(job, stream, turn.constraint)
            return ChatJob(job, turn)

    async def count_chat_tokens(
        self, request: Request, messages: Sequence[Message], chat_options: ChatOptions
    ) -> int:
        """The length of the prompt that `chat` would make, even if the context cannot hold it."""
        with closing(self._jobs.new(Job, request)) as job:
            options = GenerateOptions(overflow="slide")
            return len((await self._prepare_turn(job, messages, chat_options, options)).prompt)

    async def embed(
        self, request: Request, texts: Sequence[Prompt], options: EmbedOptions, number_bytes: int
    ) -> Embeddings:
        """The answer will take `number_bytes` of memory for each number of its vectors."""
        embedder = self.model.embedder
        self._engine.check_room(1, request.user)
        with self._jobs.starting(EmbeddingJob, request) as job:
            size = sum(len(text) + SEQUENCE_SIZE for text in texts)
            encoded = await self._run(job, size, lambda: embedder.encode(texts, options))
            numbers = len(texts) * (options.dimensions or embedder.dimensions)
            job.lease.hold("answer", sum(map(len, encoded)) * ID_BYTES + numbers * number_bytes)
            scope = self._cache_scope(job)
            job.add([embedder.submit(encoded, options, client=job.key, cache_scope=scope)])
            return await job.embeddings()

    async def tokenize(self, request: Request, text: str, add_special_tokens: bool) -> list[int]:
        with closing(self._jobs.new(Job, request)) as job:
            encode = self.tokenizer.encode
            ids = await self._run(job, len(text), lambda: encode(text, add_special_tokens))
            job.lease.hold("answer", len(ids) * ID_BYTES)
            return ids

    async def detokenize(self, request: Request, ids: list[int]) -> str:
        def measure() -> int:
            self.tokenizer.check(ids, "tokens")
            return sum(map(len, map(self.tokenizer.token_bytes, ids)))

        with closing(self._jobs.new(Job, request)) as job:
            size = await self._run(job, len(ids), measure)
            job.lease.hold("answer", size * TEXT_BYTES)
            return await self._run(job, size, lambda: self.tokenizer.decode(ids))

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

    def _cache_scope(self, job: Job[Any]) -> str | None:
        return job.key if self._settings.shares_prefixes else None

    async def _prepare_turn(
        self,
        job: Job[Any],
        messages: Sequence[Message],
        chat_options: ChatOptions,
        options: GenerateOptions,
    ) -> Turn:
        is_first = "chat_format" not in vars(self.model)
        has_grammar = bool(chat_options.tools) or chat_options.reasoning_budget is not None
        return await self._run(
            job,
            job.body_size,  # a template may write out any part of it
            lambda: self.model.chat_format.prepare(messages, chat_options, options),
            compiles=is_first or options.constrained or has_grammar,
        )

    async def _submit(
        self, job: GenerationJob, stream: bool, constraint: Constraint | None = None
    ) -> None:
        engine, options = self._engine, job.options
        lengths = [len(prompt.ids) for prompt in job.prompts]
        engine.lengths.check_work(lengths, options)
        job.lease.hold("answer", job.answer_bytes)
        scope = self._cache_scope(job)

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
        self, job: Job[Any], size: int, work: Callable[[], Result], compiles: bool = False
    ) -> Result:
        """What waits for a worker takes a place in the queue, and is skipped if its client goes."""
        if (lane := self._jobs.workers.lane_for(size, compiles)) is None:
            return work()

        def work_if_wanted() -> Result:
            job.raise_if_cancelled()
            return work()

        self._engine.check_room(self._preparing[job.key] + 1, job.key)
        self._preparing[job.key] += 1
        try:
            return await lane.run((self.name, job.key), work_if_wanted)
        finally:
            self._preparing[job.key] -= 1
