"""Checks the CUDA back end on random weights, times it, tries tilings, and times transformers.

python bench/gpu.py

It ends within nine minutes. Each line is printed as soon as it is known, the most valuable first.
"""

import gc
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple

import tokenizers
import torch
import transformers
import typer
import uvloop

from gpu_tilings import STEPS_IN_A_ROUND, try_tilings
from inkstream import Completion, GenerateOptions, InkstreamError, LanguageModel, load
from inkstream.backends.choice import CHUNK_TOKENS, resolve_device
from inkstream.backends.cuda.start import start_backend
from inkstream.backends.cuda.tuning import Tuning
from inkstream.backends.interface import Backend, Capacity, Span, Step, pages_for
from inkstream.backends.reference import ReferenceBackend
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.sampling.draw import Draw
from inkstream_cli.benchmarking.measure import Target, measure
from inkstream_cli.benchmarking.workloads import SAMPLING, WORKLOADS, Workload
from processes import listening

CausalModel: Any = transformers.AutoModelForCausalLM

MOST_KL = 5e-5
CHECKED_SPANS = (100, 1, 1, 50, 128, 19, 1)
CHECKED_TOKENS = sum(CHECKED_SPANS)  # past the first segment of attention
REPEATS = 3
STARTING_SECONDS = 30
"""Kept back from the time allowed, for this script's own imports and its clearing up."""
TEXT = [random.randrange(256) for _ in range(20_000)]

MODELS: dict[str, dict[str, Any]] = {
    "GPT-2": {"model_type": "gpt2"},
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "max_position_embeddings": 40_960,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "tie_word_embeddings": True,
    },
}
SHRUNK = {"num_hidden_layers": 1, "hidden_size": 48, "vocab_size": 256, "bos_token_id": 0}


class Row(NamedTuple):
    model: str
    workload: Workload
    over_http: bool
    target: int
    """Tokens per second on one H100."""


CROWD = Workload(clients=256, requests=256, prompt_tokens=64, new_tokens=128)
ROWS = [
    Row("GPT-2", WORKLOADS["solo"], over_http=True, target=2_500),
    Row("GPT-2", CROWD, over_http=False, target=100_000),
    Row("GPT-2", CROWD, over_http=True, target=40_000),
    Row("Qwen3-0.6B", WORKLOADS["solo"], over_http=True, target=1_300),
]


def write_random_model(folder: Path, settings: dict[str, Any]) -> None:
    """With a token for every row of the head, so that the sampler has its full work."""
    config = transformers.AutoConfig.for_model(**settings, eos_token_id=0)
    CausalModel.from_config(config).half().save_pretrained(folder)
    words = {f" {token}": token for token in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, " 0"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))


def load_peer(folder: Path, device: str, dtype: torch.dtype) -> Any:
    return CausalModel.from_pretrained(folder, dtype=dtype).to(device)


@contextmanager
def loaded(folder: Path, device: Any) -> Iterator[LanguageModel]:
    with load(folder, device=device) as model:
        yield model
    gc.collect()
    torch.cuda.empty_cache()  # the server is another process, and needs the memory


def mean_kl(backend: Backend, expected: torch.Tensor) -> float:
    """From `expected`, the float32 logits of the start of `TEXT`."""
    pages, logits, start = list(range(pages_for(CHECKED_TOKENS))), [], 0
    for length in CHECKED_SPANS:
        span, draw = Span(TEXT[start : start + length], start, pages), Draw(vocabulary=1)
        backend.launch(Step([span], list(range(length)), [draw] * length))()
        logits.append(backend.logits())
        start += length
    truth, actual = expected.double().log_softmax(-1), torch.cat(logits).double().log_softmax(-1)
    return float((truth.exp() * (truth - actual)).sum(-1).mean())


def run_together(model: LanguageModel, prompts: list[list[int]], **fields: Any) -> list[Completion]:
    options = GenerateOptions.model_validate(SAMPLING | fields)
    futures = [model.engine.submit(prompt, options) for prompt in prompts]
    return [future.result() for future in futures]


def check(name: str, folder: Path, device: str) -> None:
    with torch.inference_mode():
        ids = torch.tensor([TEXT[:CHECKED_TOKENS]], device=device)
        expected = load_peer(folder, device, torch.float32)(ids).logits[0].cpu()
    with loaded(folder, device) as model:
        kl = mean_kl(model.engine.backend, expected)
        if not kl <= MOST_KL:
            raise InkstreamError(f"{name}: mean KL from float32 is {kl:.1e}, over {MOST_KL:.0e}")
        prompts = [TEXT[length : 2 * length] for length in range(5, 400, 4)]
        seeded = {"max_new_tokens": 16, "seed": 1, "logprobs": 2}
        crowded = run_together(model, prompts, **seeded)
        for prompt, answer in list(zip(prompts, crowded, strict=True))[::14]:
            if run_together(model, [prompt], **seeded)[0].tokens != answer.tokens:
                raise InkstreamError(f"{name}: a seeded answer changes with the batch")
    print(f"{name}: mean KL {kl:.1e}; seeded answers are the same alone and in a crowd", flush=True)


def settled(run: Callable[[], float]) -> float:
    """The median figure, after a run that compiles and warms up."""
    run()
    return median(run() for _ in range(REPEATS))


def time_batches(workload: Workload, complete: Callable[[list[list[int]]], object]) -> float:
    def run() -> float:
        prompts, began = workload.prompts(TEXT), time.perf_counter()
        for first in range(0, len(prompts), workload.clients):
            complete(prompts[first : first + workload.clients])
        return workload.requests * workload.new_tokens / (time.perf_counter() - began)

    return settled(run)


def time_engine(folder: Path, workload: Workload, device: str) -> float:
    with loaded(folder, device) as model:
        count = workload.new_tokens
        return time_batches(
            workload, lambda batch: run_together(model, batch, max_new_tokens=count)
        )


def time_server(folder: Path, workload: Workload, device: str) -> float:
    serve = [sys.executable, "-m", "inkstream_cli", "serve"]
    with listening([*serve, folder, "--device", device]) as server:
        target = Target(server.url, "generate", str(folder))
        return settled(lambda: uvloop.run(measure(target, workload, TEXT)).tokens_per_second)


@cache
def time_peer(folder: Path, workload: Workload, device: str) -> float:
    """On a GPU, a static cache makes `generate` compile its decoding step into a CUDA graph."""
    torch.compiler.reset()  # or a second shape would be compiled as a dynamic one
    peer = load_peer(folder, device, torch.float16)
    peer.generation_config.update(
        do_sample=True,
        temperature=SAMPLING["temperature"],
        top_k=SAMPLING["top_k"],
        max_new_tokens=workload.new_tokens,
        eos_token_id=None,
        cache_implementation="static",
    )

    def complete(prompts: list[list[int]]) -> None:
        ids = torch.tensor(prompts, device=device)
        answers = peer.generate(ids, attention_mask=torch.ones_like(ids)).cpu()
        assert answers.shape[1] == workload.prompt_tokens + workload.new_tokens

    return time_batches(workload, complete)


def shortened(row: Row) -> Row:
    """For a rehearsal, which still sends every request."""
    return row._replace(workload=replace(row.workload, prompt_tokens=2, new_tokens=2))


def describe(row: Row) -> str:
    workload = row.workload
    work = f"{workload.clients} x ({workload.prompt_tokens} + {workload.new_tokens})"
    return f"{row.model}, {work}, {'HTTP' if row.over_http else 'engine'}"


def own_figures(rows: list[Row], folders: dict[str, Path], rehearse: bool) -> None:
    """Write each model, check it and time it."""
    device = "cpu" if rehearse else "cuda"
    torch.manual_seed(0)
    for name, settings in MODELS.items():
        write_random_model(folders[name], settings | SHRUNK if rehearse else settings)
        check(name, folders[name], device)
        for row in (row for row in rows if row.model == name):
            timer = time_server if row.over_http else time_engine
            speed = timer(folders[name], row.workload, device)
            print(f"{describe(row)}: {speed:,.0f} tokens/s, target {row.target:,}", flush=True)


def tiling_figures(folders: dict[str, Path], rehearse: bool) -> None:
    """The models take turns, so that both have the first candidates if time runs out."""

    def trials(folder: Path) -> Iterator[str]:
        read = read_checkpoint(folder)
        weights = dict(read.weights)

        def build(tuning: Tuning) -> Backend:
            if rehearse:
                return ReferenceBackend(read.spec, weights, capacity, "cpu")
            return start_backend(read.spec, weights, capacity, tuning=tuning)

        capacity = Capacity(CROWD.clients, CHUNK_TOKENS["cuda"], kv_cache_mb=1024)
        lines = try_tilings(build, TEXT, 1 if rehearse else STEPS_IN_A_ROUND)
        return islice(lines, 2 if rehearse else None)

    for lines in zip(*map(trials, folders.values()), strict=True):
        for name, line in zip(folders, lines, strict=True):
            print(f"{name}, tilings: {line}", flush=True)


def peer_figures(rows: list[Row], folders: dict[str, Path], rehearse: bool) -> None:
    for row in rows:
        speed = time_peer(folders[row.model], row.workload, "cpu" if rehearse else "cuda")
        print(f"{describe(row)}: transformers {speed:,.0f} tokens/s", flush=True)


def run_part(part: Callable[[], None]) -> None:
    os.setpgid(0, 0)  # so that its server and its compilers end with it
    transformers.logging.disable_progress_bar()
    try:
        part()
    except InkstreamError as error:
        sys.exit(f"gpu.py: {error}")


def run_until(deadline: float, name: str, part: Callable[[], None], forks: bool) -> bool:
    """Run `part` in a process that can be ended in mid-compilation. False if it fails."""
    context: Any = get_context("fork" if forks else "spawn")
    process = context.Process(target=run_part, args=(part,))
    process.start()
    try:
        process.join(max(0, deadline - time.monotonic()))
    finally:
        if unfinished := process.is_alive():
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
    if unfinished:
        print(f"Time ran out for {name}", flush=True)
    return bool(unfinished or process.exitcode == 0)


def main(
    minutes: Annotated[float, typer.Option(help="End within this time.")] = 9,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Try this script on the CPU, with tiny models.")
    ] = False,
) -> None:
    """Check the CUDA back end on random weights, time it, try tilings, and time transformers."""
    end = time.monotonic() + 60 * minutes - STARTING_SECONDS
    if not rehearse:
        resolve_device("cuda", needs_triton=True)
    machine = "A rehearsal on the CPU" if rehearse else torch.cuda.get_device_name()
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{machine}, {versions}", flush=True)
    rows = [*map(shortened, ROWS)] if rehearse else ROWS
    run = partial(run_until, forks=rehearse)  # a forked child cannot use CUDA
    with TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in MODELS}
        passed = run(end, "the checks", partial(own_figures, rows, folders, rehearse))
        if not passed or time.monotonic() >= end:
            raise typer.Exit(1)
        halfway = (time.monotonic() + end) / 2
        passed = run(halfway, "further tilings", partial(tiling_figures, folders, rehearse))
        passed &= run(end, "transformers", partial(peer_figures, rows, folders, rehearse))
    raise typer.Exit(not passed)


if __name__ == "__main__":
    try:
        typer.run(main)
    except InkstreamError as error:
        sys.exit(f"gpu.py: {error}")
