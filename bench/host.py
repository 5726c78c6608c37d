"""How many tokens the host can feed a GPU, for each second of its own CPU time.

python bench/host.py

The engine and the CUDA back end are the real ones, around a device that takes no time. So this
needs Triton but no GPU, and leaves out only the few calls to CUDA in each step.
"""

import gc
import random
import socket
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from statistics import median
from typing import Any, cast

import httpx
import tokenizers
import torch
import uvloop
from torch import Tensor

from inkstream import GPT, GenerateOptions, GptConfig, LanguageModel
from inkstream.backends.choice import CHUNK_TOKENS
from inkstream.backends.cuda.backend import CudaBackend
from inkstream.backends.cuda.gpu import Gpu
from inkstream.backends.interface import Capacity
from inkstream.engine.engine import Engine
from inkstream.spec import spec_of
from inkstream.text.tokenizer import Tokenizer
from inkstream_cli.benchmarking.measure import Target, measure
from inkstream_cli.benchmarking.workloads import SAMPLING, Workload
from inkstream_server.app import create_app
from inkstream_server.hosting.server import bind, create_server, url_of

CONFIG = GptConfig(max_positions=8192, layers=1, heads=1, dimension=16)
CROWD = Workload(clients=256, requests=256, prompt_tokens=64, new_tokens=128)
LONG = Workload(clients=256, requests=256, prompt_tokens=64, new_tokens=512, shared_tokens=7600)
TEXT = random.Random(0).choices(range(CONFIG.vocab_size), k=100_000)
RUNS = 3


class InstantGpu:
    """Runs no kernel. Its draws come out as assorted tokens."""

    device = torch.device("cpu")
    active = nullcontext

    def __init__(self) -> None:
        self._tokens = torch.tensor(TEXT[:4096], dtype=torch.int32)

    def free_bytes(self) -> int:
        return 2**30

    def run(self, *arguments: object, **named: object) -> None:
        """There is nothing to launch on."""

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        return lambda: None

    def upload(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source.clone())  # as through pinned memory

    def download(self, source: Tensor) -> Callable[[], Tensor]:
        results, first = source.clone(), random.randrange(2048)
        results[:, 0] = self._tokens[first : first + len(results)]
        return lambda: results

    def finish(self) -> None:
        """Nothing is ever queued."""


def instant_model() -> LanguageModel:
    words = {f" {token}": token for token in range(CONFIG.vocab_size)}
    raw = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, " 0"))
    raw.decoder = tokenizers.decoders.Fuse()
    tokenizer = Tokenizer(raw, CONFIG.vocab_size)
    for token in TEXT[:4096]:
        tokenizer.token_bytes(token)  # as in a server that has run for a while
    capacity, gpu = Capacity(CROWD.clients, CHUNK_TOKENS["cuda"]), cast(Gpu, InstantGpu())
    backend = CudaBackend(spec_of(CONFIG), GPT(CONFIG).state_dict(), capacity, gpu)
    gc.freeze()  # as `inkstream serve` does
    return LanguageModel("instant", Engine(backend, tokenizer))


def report(name: str, rate: Callable[[], float]) -> None:
    rate()
    print(
        f"{name:40} {median(rate() for _ in range(RUNS)):8,.0f} tokens per CPU-second", flush=True
    )


def options_for(workload: Workload, **fields: Any) -> GenerateOptions:
    return GenerateOptions.model_validate(
        SAMPLING | {"max_new_tokens": workload.new_tokens} | fields
    )


def crowd_rate(engine: Engine, **first: Any) -> float:
    """From the first submission to the last answer. The first request has further options."""
    options = [options_for(CROWD, **first), *[options_for(CROWD)] * (CROWD.requests - 1)]
    prompts, began = CROWD.prompts(TEXT), time.process_time()
    wait(list(map(partial(engine.submit, cache_scope=""), prompts, options)))
    return CROWD.requests * CROWD.new_tokens / (time.process_time() - began)


def decoding_rate(engine: Engine) -> float:
    """From the last prompt's first token to the first answer."""
    marks: list[tuple[int, float]] = []

    def mark(_: object) -> None:
        marks.append((engine.meter.generated_tokens, time.process_time()))

    submit = partial(engine.submit, options=options_for(LONG), cache_scope="")
    *prompts, last = LONG.prompts(TEXT)
    futures = list(map(submit, prompts))
    futures.append(submit(last, on_token=lambda token: None if marks else mark(token)))
    for future in futures:
        future.add_done_callback(mark)
    wait(futures)
    (tokens, began), (later_tokens, ended) = marks[:2]
    return (later_tokens - tokens) / (ended - began)


def serve(listener: socket.socket) -> None:
    app = create_app(instant_model())
    app.get("/cpu-seconds")(lambda: time.process_time())
    create_server(app).run([listener])


def report_server() -> None:
    with bind("127.0.0.1", 0) as listener:
        listener.listen(CROWD.clients)
        server = get_context("fork").Process(target=serve, args=(listener,), daemon=True)
        server.start()
        url = url_of(listener)

        def clock() -> float:
            return float(httpx.get(f"{url}/cpu-seconds", timeout=60, trust_env=False).text)

        def rate() -> float:
            began = clock()
            uvloop.run(measure(Target(url, "generate", "instant"), CROWD, TEXT))
            return CROWD.requests * CROWD.new_tokens / (clock() - began)

        report("HTTP, 256 x (64 + 128)", rate)
        server.terminate()
        server.join()


if __name__ == "__main__":
    torch.set_num_threads(1)
    report_server()
    with instant_model() as instant:
        crowd = partial(crowd_rate, instant.engine)
        report("engine, 256 x (64 + 128)", crowd)
        report("the same, with one penalised request", partial(crowd, presence_penalty=1))
        report("engine, 256 decoding near position 8,000", partial(decoding_rate, instant.engine))
