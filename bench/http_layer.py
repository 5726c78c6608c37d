"""How many token events a second the HTTP layer delivers to 256 streams.

A second process serves the real app on loopback, with no model behind it:

- `stand-in`: an engine that only hands out a ready-made token. It waits between steps, as for a
  GPU, and so offers 128,000 events a second.
- `flood`: the same without the wait.
- `engine`: the real engine with its scheduler, on a back end that computes nothing.
"""

import gc
import socket
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from multiprocessing import get_context
from queue import SimpleQueue
from statistics import median
from types import SimpleNamespace
from typing import Any, cast, get_args

import uvloop

from inkstream import GenerateOptions, GptConfig, LanguageModel
from inkstream.backends.interface import Backend, Capacity, Step, pages_for
from inkstream.engine.engine import Engine
from inkstream.engine.request import OnToken, Submission
from inkstream.results import Completion, Token, Usage
from inkstream.sampling.draw import Drawn
from inkstream.text.characters import character_tokenizer
from inkstream.text.tokenizer import Tokenizer
from inkstream_cli.benchmarking.measure import Api, Target, measure
from inkstream_cli.benchmarking.workloads import Workload
from inkstream_server.app import create_app
from inkstream_server.hosting.server import bind, create_server, url_of

WORKLOAD = Workload(clients=256, requests=256, prompt_tokens=8, new_tokens=400)
RUNS = 3
STEP_SECONDS = {"stand-in": 0.002, "flood": 0.0}
TOKEN = Token(1, " the")


class StandInEngine(Engine):
    def __init__(self, backend: Backend, tokenizer: Tokenizer, step_seconds: float) -> None:
        super().__init__(backend, tokenizer)
        self._new: SimpleQueue[tuple[Future[Completion], OnToken]] = SimpleQueue()
        threading.Thread(target=self._hand_out, args=(step_seconds,), daemon=True).start()

    def submit_all(
        self, submissions: Iterable[Submission], options: GenerateOptions, **_: Any
    ) -> list[Future[Completion]]:
        (submission,) = submissions
        assert submission.on_token
        self._new.put((future := Future[Completion](), submission.on_token))
        return [future]

    def _hand_out(self, step_seconds: float) -> None:
        count = WORKLOAD.new_tokens
        usage = Usage(WORKLOAD.prompt_tokens, count, 0)
        completion = Completion(TOKEN.text * count, [TOKEN] * count, "length", 0, usage)
        while streams := [self._new.get() for _ in range(WORKLOAD.clients)]:
            began = time.monotonic()
            for step in range(count):
                if step_seconds:
                    time.sleep(max(0, began + step * step_seconds - time.monotonic()))
                for _, on_token in streams:
                    on_token(TOKEN)
            for future, _ in streams:
                future.set_result(completion)


def empty_backend() -> Backend:
    def launch(step: Step) -> Any:
        assert step.make_draws
        step.make_draws()
        drawn = [Drawn(TOKEN.id)] * len(step.draws)
        return lambda: drawn

    context, capacity = GptConfig().max_positions, Capacity(WORKLOAD.clients, chunk_tokens=2048)
    pages = capacity.max_batch * pages_for(context)
    parts = {"context": context, "capacity": capacity, "pages": pages, "launch": launch}
    modes = {"asynchronous": True, "speculation": None}
    return cast(Backend, SimpleNamespace(**parts, **modes, close=lambda: None))


def serve(listener: socket.socket, kind: str) -> None:
    backend, tokenizer = empty_backend(), Tokenizer(character_tokenizer("ab"), 2)
    if kind in STEP_SECONDS:
        engine: Engine = StandInEngine(backend, tokenizer, STEP_SECONDS[kind])
    else:
        engine = Engine(backend, tokenizer)
    server = create_server(create_app(LanguageModel(kind, engine)))
    gc.freeze()
    server.run([listener])


def report(kind: str) -> None:
    with bind("127.0.0.1", 0) as listener:
        listener.listen(WORKLOAD.clients)
        server = get_context("fork").Process(target=serve, args=(listener, kind), daemon=True)
        server.start()
        for api in get_args(Api):
            target = Target(url_of(listener), api, kind)
            runs = [uvloop.run(measure(target, WORKLOAD, [0, 1] * 100)) for _ in range(RUNS)]
            print(
                f"{kind:9} {api:9} {median(run.tokens_per_second for run in runs):9,.0f} events/s, "
                f"p99 gap {median(run.between_tokens_p99_ms for run in runs):5.1f} ms",
                flush=True,
            )
        server.terminate()
        server.join()


if __name__ == "__main__":
    for kind in (*STEP_SECONDS, "engine"):
        report(kind)
