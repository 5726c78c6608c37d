"""Times embeddings of real sentences and paragraphs, with Inkstream and its peers in turn.

    python bench/embeddings.py PEERS_FOLDER TEXT_FILE [--rounds 5] [--only NAME]...

docs/embeddings.md says what the folder holds.
"""

import asyncio
import base64
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import numpy as np
import typer
import uvloop
from numpy.typing import NDArray

from inkstream.checkpoints.hub import locate
from inkstream.checkpoints.tokenizer import read_tokenizer
from inkstream_cli.benchmarking.connection import Reply, post
from processes import Command, listening

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256
ORACLE = "sentence-transformers"
THREADS = str(len(os.sched_getaffinity(0)))
BATCH_SIZES = (1, 4, 16)
"""Of the libraries. Their best counts."""
LLAMA_SLOTS = (1, 4)
REST_SECONDS = 0.1
"""For the last contender's threads to stop spinning."""


class Workload(NamedTuple):
    calls: list[list[str]]
    clients: int


class Timing(NamedTuple):
    seconds: float
    latencies: list[float]
    vectors: NDArray[np.float32]


Timers = dict[str, Callable[[Workload], Timing]]
"""By setting."""


def workloads(file: Path, count: int) -> dict[str, Workload]:
    """Three of every four texts are sentences, and the fourth is a whole paragraph."""
    encode = read_tokenizer(MODEL).encode
    lines = (line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines())
    paragraphs = [each for each in lines if len(each) > 200 and len(encode(each)) <= MOST_TOKENS]
    split = (part for each in paragraphs for part in re.split(r"(?<=[.?!]) +(?=[A-Z])", each))
    sentences, draw = [each for each in split if len(each) > 20], random.Random(0)
    texts = draw.sample(paragraphs, count // 4) + draw.sample(sentences, count - count // 4)
    draw.shuffle(texts)
    short = draw.sample([each for each in sentences if 10 <= len(encode(each)) <= 16], 40)
    lengths = sorted(len(encode(each)) for each in texts)
    print(f"{count} texts of {lengths[0]} to {lengths[-1]} tokens, {sum(lengths):,} in all")
    return {
        "bulk": Workload([texts], clients=1),
        "calls": Workload([texts[first : first + 8] for first in range(0, count, 8)], clients=4),
        "one": Workload([[each] for each in short], clients=1),
    }


def contenders(peers: Path) -> dict[str, Callable[[], AbstractContextManager[Timers]]]:
    serve: Command = [sys.executable, "-m", "inkstream_cli", "serve", MODEL, "--device=cpu"]
    script = Path(__file__).with_name("embedding_peers.py")
    onnx = [peers / "minilm.onnx", locate(MODEL).path("tokenizer.json")]

    def llama(kind: str) -> dict[str, Command]:
        command: Command = [peers / "llama/bin/llama-server", "-m", peers / f"minilm-{kind}.gguf"]
        command += ["--embeddings", "-t", THREADS]
        return {f"{n} slots": [*command, "-np", str(n), "-c", str(512 * n)] for n in LLAMA_SLOTS}

    return {
        ORACLE: partial(_library, [sys.executable, script, "sentence_transformers", MODEL]),
        "ONNX Runtime": partial(
            _library, [peers / "venv/bin/python", script, "onnxruntime", *onnx]
        ),
        "llama-server F16": partial(_servers, llama("F16")),
        "llama-server Q8_0": partial(_servers, llama("Q8_0")),
        "Inkstream 16": partial(_servers, {"": serve}),
        "Inkstream 8": partial(_servers, {"": [*serve, "--precision=8"]}),
    }


@contextmanager
def _servers(commands: dict[str, Command]) -> Iterator[Timers]:
    with ExitStack() as stack:
        urls = {name: stack.enter_context(listening(each)).url for name, each in commands.items()}
        yield {name: partial(_time_server, url) for name, url in urls.items()}


def _time_server(url: str, workload: Workload) -> Timing:
    replies: dict[int, Reply] = {}
    unsent = enumerate(workload.calls)

    async def client() -> None:
        for index, texts in unsent:
            body = {"input": texts, "encoding_format": "base64"}
            replies[index] = await post(f"{url}/v1/embeddings", body, None)

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(workload.clients)))

    uvloop.run(clients())
    done = [replies[index] for index in range(len(replies))]
    bodies = [json.loads(b"".join(piece for _, piece in each.chunks)) for each in done]
    encoded = [each["embedding"] for body in bodies for each in body["data"]]
    return Timing(
        max(each.chunks[-1][0] for each in done) - done[0].sent_at,
        [each.chunks[-1][0] - each.sent_at for each in done],
        np.stack([np.frombuffer(base64.b64decode(each), np.float32) for each in encoded]),
    )


@contextmanager
def _library(command: Command) -> Iterator[Timers]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:

        def timer(batch_size: int, workload: Workload) -> Timing:
            assert peer.stdin
            assert peer.stdout
            peer.stdin.write(json.dumps([workload.calls, batch_size]).encode() + b"\n")
            peer.stdin.flush()
            latencies, vectors = json.loads(peer.stdout.readline())
            return Timing(sum(latencies), latencies, np.array(vectors, np.float32))

        yield {f"batches of {size}": partial(timer, size) for size in BATCH_SIZES}


def _cost(workload: str, timing: Timing) -> float:
    """In seconds."""
    return median(timing.latencies) if workload == "one" else timing.seconds


def main(
    peers: Path,
    text: Path,
    texts: int = 128,
    rounds: int = 5,
    only: Annotated[list[str] | None, typer.Option(help="A contender's name.")] = None,
) -> None:
    loads = workloads(text, texts)
    timings: dict[tuple[str, str], list[Timing]] = defaultdict(list)
    with ExitStack() as stack:
        starts = {
            name: each for name, each in contenders(peers).items() if name in (only or [name])
        }
        running = {name: stack.enter_context(start()) for name, start in starts.items()}
        best = {}
        for name, timers in running.items():
            for timer in timers.values():
                timer(Workload(loads["calls"].calls[:2], clients=1))  # to warm up
            for load, workload in loads.items():
                tried = {each: _cost(load, timer(workload)) for each, timer in timers.items()}
                best[name, load] = min(tried, key=tried.__getitem__)
        for _ in range(rounds):
            for (name, load), setting in best.items():
                time.sleep(REST_SECONDS)
                timings[name, load].append(running[name][setting](loads[load]))

    print("| | bulk, texts/s | calls, texts/s | one, ms | least cosine |\n|" + " --- |" * 5)
    for name in running:
        bulk, calls, one = (median(_cost(each, t) for t in timings[name, each]) for each in loads)
        cosine = ""
        if ORACLE in running:
            own, oracle = (timings[each, "bulk"][0].vectors for each in (name, ORACLE))
            cosine = f"{(own.astype(float) * oracle).sum(axis=1).min():.6f}"
        print(
            f"| {name} | {texts / bulk:.0f} | {texts / calls:.0f} | {1000 * one:.1f} | {cosine} |"
        )
    print(*(f"{' '.join(key)}: {each}" for key, each in best.items() if each), sep="; ")


if __name__ == "__main__":
    typer.run(main)
