"""A job whose sequences generate tokens.

The engine's thread only appends to a queue, so it never waits for a client.
"""

from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from starlette.requests import Request

from inkstream.engine.meter import ending_of
from inkstream.engine.request import Submission
from inkstream.options import GenerateOptions
from inkstream.results import Completion, Token
from inkstream_server.serving.job import ID_BYTES, Job
from inkstream_server.serving.waker import Waker

# What Python's objects and the answer's JSON take for each of these.
TOKEN_BYTES = 256
LOGPROB_BYTES = 320

Update = tuple[int, Token | Completion]
"""A sequence's number, with its next token or its end."""


class EncodedPrompt(NamedTuple):
    ids: list[int]
    scores: list[Token]
    """If asked for, the tokens after the first. All are here before the sequence's first update."""


class GenerationJob(Job[Completion]):
    options: GenerateOptions

    def __init__(
        self, request: Request, waker: Waker, on_end: Callable[[Job[Completion]], None]
    ) -> None:
        super().__init__(request, waker, on_end)
        self.prompts: list[EncodedPrompt] = []
        """Of each sequence."""
        self._choices = 1
        self._scored = False
        self._streamed = 0  # tokens
        self._unstreamed: list[Token] = []  # only to be counted, and appending is the cheapest way
        self._inbox: deque[tuple[int, Token | Future[Completion]]] = deque()
        self._signalled = False
        self._nudged = False

    def plan(
        self, prompts: list[list[int]], options: GenerateOptions, choices: int, score: bool = False
    ) -> None:
        """Settle on `choices` sequences of each prompt. With logprobs, `score` the prompts too."""
        self.prompts = [EncodedPrompt(ids, []) for ids in prompts for _ in range(choices)]
        self.options, self._choices = options, choices
        self._scored = score and options.logprobs is not None

    def choice(self, number: int) -> int:
        """Without a seed each sequence draws its own, which then replays it as a first choice."""
        return 0 if self.options.seed is None else number % self._choices

    def submissions(self, stream: bool) -> list[Submission]:
        return [
            Submission(
                prompt.ids,
                partial(self.post, number) if stream else self._unstreamed.append,
                prompt.scores.append if self._scored else None,
                self.choice(number),
            )
            for number, prompt in enumerate(self.prompts)
        ]

    @property
    def answer_size(self) -> int:
        """How many ids, tokens and log-probabilities there are to word, so far."""
        return self._prompt_tokens + self._tokens * (1 + self._logprobs_per_token)

    @property
    def answer_bytes(self) -> int:
        """An estimate of the memory that the prompts and the answer hold, so far."""
        each = TOKEN_BYTES + self._logprobs_per_token * LOGPROB_BYTES
        return self._prompt_tokens * ID_BYTES + self._tokens * each

    @property
    def grown_bytes(self) -> int | None:
        return self.answer_bytes if self.prompts else None

    @property
    def _prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    @property
    def _tokens(self) -> int:
        """Those that have been generated, and those of the prompts that will be scored."""
        generated = self._streamed + len(self._inbox) + len(self._unstreamed)
        return generated + (self._prompt_tokens if self._scored else 0)

    @property
    def _logprobs_per_token(self) -> int:
        return 0 if self.options.logprobs is None else 1 + self.options.logprobs

    def post(self, number: int, news: Token | Future[Completion]) -> None:
        """Safe from any thread. News that piles up is read in one go."""
        self._inbox.append((number, news))
        if not self._signalled:
            self._signalled = True
            self._waker.wake(self._ready)

    def nudge(self) -> None:
        """Have `updates` yield a batch, even an empty one."""
        self._nudged = True
        self._ready.set()

    def summary(self) -> dict[str, object]:
        """For the log. Only a sequence that has finished reports its new tokens."""
        endings = {future: ending_of(future) for future in list(self._futures) if future.done()}
        finished = [future for future, end in endings.items() if end not in ("cancelled", "error")]
        return {
            "prompt_tokens": self._prompt_tokens if self._futures else 0,
            "completion_tokens": sum(len(future.result().tokens) for future in finished),
            "finish": ",".join(sorted(set(endings.values()))) or "-",
        }

    async def updates(self) -> AsyncGenerator[list[Update], None]:
        """Batches of news until every sequence has ended. One's error is raised, and ends all."""
        unfinished = len(self._futures)
        try:
            while unfinished:
                await self._ready.wait()
                self._ready.clear()
                self._signalled = False
                batch: list[Update] = []
                for _ in range(len(self._inbox)):
                    number, news = self._inbox.popleft()
                    if isinstance(news, Token):
                        batch.append((number, news))
                    elif error := self._cause if news.cancelled() else news.exception():
                        if batch:
                            yield batch
                        raise error
                    else:
                        batch.append((number, news.result()))
                        unfinished -= 1
                self._streamed += len(batch)
                if batch or self._nudged:
                    self._nudged = False
                    yield batch
        finally:
            self.cancel()

    async def completions(self) -> list[Completion]:
        """Wait for the end of every sequence."""
        async with aclosing(self.updates()) as updates:
            async for _ in updates:
                pass
        self.lease.resize("answer", self.answer_bytes)
        return [future.result() for future in self._futures]
