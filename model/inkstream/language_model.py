"""`load`: a model with its tokenizer, generating text on the fast path."""

import weakref
from collections.abc import Generator
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from inkstream.backends.choice import Device, Precision, create_backend
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.engine.engine import Engine
from inkstream.engine.request import OnToken
from inkstream.options import GenerateOptions
from inkstream.results import Completion, Token

DEFAULT_MODEL = "openai-community/gpt2"

Prompt = str | list[int]


class LanguageModel:
    """Any number of threads may generate at once: the engine batches their work."""

    def __init__(self, name: str, engine: Engine) -> None:
        self.name = name
        self.engine = engine
        self.config = engine.backend.config
        self.tokenizer = engine.tokenizer
        self._close = weakref.finalize(self, engine.close)

    def generate(
        self,
        prompt: Prompt,
        options: GenerateOptions | None = None,
        on_token: OnToken | None = None,
        **fields: Any,
    ) -> Completion:
        """Continue `prompt`. Keyword arguments are fields of `GenerateOptions`."""
        future = self._submit(prompt, options, fields, on_token)
        try:
            return future.result()
        finally:
            future.cancel()

    def stream(
        self, prompt: Prompt, options: GenerateOptions | None = None, **fields: Any
    ) -> Generator[Token, None, None]:
        """Yield tokens as they come. Closing or dropping the generator ends the work."""
        tokens: SimpleQueue[Token | None] = SimpleQueue()
        future = self._submit(prompt, options, fields, tokens.put)
        future.add_done_callback(lambda _: tokens.put(None))
        try:
            while token := tokens.get():
                yield token
            future.result()
        finally:
            future.cancel()

    def encode(self, prompt: Prompt, options: GenerateOptions) -> list[int]:
        """A prompt's ids. An empty one becomes the beginning-of-text token, if there is one."""
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            if options.overflow == "error":
                tokenizer.check_length(len(prompt), self.config.max_positions)
            prompt = tokenizer.encode(prompt)
        return prompt if prompt or tokenizer.begin_token is None else [tokenizer.begin_token]

    def close(self) -> None:
        """End the engine. This also happens when the model is dropped, and at exit."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(
        self,
        prompt: Prompt,
        options: GenerateOptions | None,
        fields: dict[str, Any],
        on_token: OnToken | None,
    ) -> Future[Completion]:
        options = GenerateOptions(**{**dict(options or ()), **fields})
        return self.engine.submit(self.encode(prompt, options), options, on_token, cache_scope="")


def load(
    name: str | Path = DEFAULT_MODEL,
    *,
    device: Device = "auto",
    precision: Precision = 16,
    threads: int | None = None,
    max_batch: int | None = None,
    max_queue: int | None = None,
    kv_cache_mb: int | None = None,
) -> LanguageModel:
    """Load a folder or a Hugging Face model. Settings left at None are chosen for the device."""
    checkpoint = read_checkpoint(name)
    backend = create_backend(
        checkpoint.config,
        checkpoint.weights,
        device=device,
        precision=precision,
        threads=threads,
        max_batch=max_batch,
        kv_cache_mb=kv_cache_mb,
    )
    return LanguageModel(str(name), Engine(backend, checkpoint.tokenizer, max_queue))
