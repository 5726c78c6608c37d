"""The one way from a route to the model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from inkstream.errors import RequestError
from inkstream.language_model import LanguageModel, Prompt
from inkstream.options import GenerateOptions
from inkstream_server.job import Job
from inkstream_server.settings import MAX_RECOMPUTED_TOKENS, Settings

Result = TypeVar("Result")

LONGEST_INLINE_INPUT = 2048
"""In characters or tokens. Work on anything longer would pause the streams."""


class Service:
    def __init__(self, model: LanguageModel, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self._worker = ThreadPoolExecutor(1)  # one at a time, as tokenizing takes much memory

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """Do work that grows with an input's `size`, off the event loop if that is large."""
        if size <= LONGEST_INLINE_INPUT:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._worker, work)

    async def start(
        self, request: Request, prompt: Prompt, options: GenerateOptions, stream: bool
    ) -> Job:
        """Validate and admit a request, so that a refusal comes before a stream's first byte."""
        model, job = self.model, Job(request.receive)
        scope = request.user if self.settings.shares_prefixes else None

        def submit() -> None:
            ids = model.encode(prompt, options)
            _check_recomputation(len(ids), options, model.config.max_positions)
            on_token = partial(job.post, 0) if stream else None
            job.add(model.engine.submit(ids, options, on_token, cache_scope=scope))

        await self.run(len(prompt), submit)
        return job

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)


def _check_recomputation(prompt_tokens: int, options: GenerateOptions, context: int) -> None:
    options.check_fit(prompt_tokens, context)
    growing = range(prompt_tokens, min(context + 1, prompt_tokens + options.max_new_tokens))
    recomputed = (options.max_new_tokens - len(growing)) * context
    if not options.use_cache:
        recomputed += sum(growing)
    if recomputed > MAX_RECOMPUTED_TOKENS:
        cause = "sliding the window" if options.use_cache else "use_cache=false"
        raise RequestError(
            f"{cause} would recompute {recomputed} tokens, and the limit is "
            f"{MAX_RECOMPUTED_TOKENS}. Lower max_new_tokens",
            "max_new_tokens",
        )


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]
