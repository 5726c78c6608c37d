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
from itertools import product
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
BATCH_SIZES = {
    "sentence_transformers": {"bulk": 16, "calls": 4, "one": 1},
    "onnxruntime": {"bulk": 4, "calls": 1, "one": 1},
}
"""For each library and workload, the fastest of 1, 4 and 16 on two cores."""
REST_SECONDS = 0.1
"""For the last contender's threads to stop spinning."""


class Workload(NamedTuple):
    calls: list[list[str]]
    clients: int


class Timing(NamedTuple):
    seconds: float
    latencies: list[float]
    vectors: NDArray[np.float32]


Timer = Callable[[str, Workload], Timing]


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


def contenders(peers: Path) -> dict[str, AbstractContextManager[Timer]]:
    serve: Command = [sys.executable, "-m", "inkstream_cli", "serve", MODEL, "--device=cpu"]
    llama: Command = [peers / "llama/bin/llama-server", "-m", peers / "minilm-F16.gguf"]
    onnx = [peers / "minilm.onnx", locate(MODEL).path("tokenizer.json")]
    return {
        ORACLE: _library(sys.executable, "sentence_transformers", MODEL),
        "ONNX Runtime": _library(peers / "venv/bin/python", "onnxruntime", *onnx),
        "llama-server": _server([*llama, "--embeddings", "-t", THREADS, "-np", "4", "-c", "2048"]),
        "Inkstream 16": _server(serve),
        "Inkstream 8": _server([*serve, "--precision=8"]),
    }


@contextmanager
def _server(command: Command) -> Iterator[Timer]:
    with listening(command) as listener:
        yield lambda name, workload: _time_server(listener.url, workload)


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
def _library(python: str | Path, library: str, *files: str | Path) -> Iterator[Timer]:
    command: Command = [python, Path(__file__).with_name("embedding_peers.py"), library, *files]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:

        def timer(name: str, workload: Workload) -> Timing:
            assert peer.stdin
            assert peer.stdout
            job = workload.calls, BATCH_SIZES[library][name]
            peer.stdin.write(json.dumps(job).encode() + b"\n")
            peer.stdin.flush()
            latencies, vectors = json.loads(peer.stdout.readline())
            return Timing(sum(latencies), latencies, np.array(vectors, np.float32))

        yield timer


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
        running = {
            name: stack.enter_context(contender)
            for name, contender in contenders(peers).items()
            if not only or name in only
        }
        for timer in running.values():
            timer("calls", Workload(loads["calls"].calls[:2], clients=1))  # to warm up
        for _, (load, workload), name in product(range(rounds), loads.items(), running):
            time.sleep(REST_SECONDS)
            timings[name, load].append(running[name](load, workload))

    print("| | bulk, texts/s | calls, texts/s | one, ms | least cosine |\n|" + " --- |" * 5)
    for name in running:
        bulk, calls, one = (median(_cost(each, t) for t in timings[name, each]) for each in loads)
        cosine = ""
        if ORACLE in running:
            own, oracle = (timings[each, "bulk"][0].vectors for each in (name, ORACLE))
            cosine = f"{(own.astype(float) * oracle).sum(axis=1).min():.7f}"
        print(
            f"| {name} | {texts / bulk:.0f} | {texts / calls:.0f} | {1000 * one:.1f} | {cosine} |"
        )


if __name__ == "__main__":
    typer.run(main)
