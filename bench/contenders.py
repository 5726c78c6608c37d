"""Inkstream and its peers, each started with its best settings and timed on a workload."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import uvloop

from inkstream_cli.benchmarking.measure import Api, Target, measure
from inkstream_cli.benchmarking.workloads import SAMPLING, Workload
from inkstream_server.hosting.server import bind

START_SECONDS = 180
THREADS = str(len(os.sched_getaffinity(0)))
LLAMA_SLOTS = {"1 slot": "-np 1 -c 1024", "32 slots": "-np 32 -c 16384 -kvu"}


class Timing(NamedTuple):
    tokens_per_second: float
    first_token_ms: float


Timer = Callable[[Workload, list[int]], Timing]


class Contender(NamedTuple):
    name: str
    bits: int
    """The class it competes in. Float32 counts as 16."""
    start: Callable[[], AbstractContextManager[Timer]]
    setting: str = ""
    """Of one name's settings, the best counts."""


def contenders(peers: Path, model: str, speculation: str = "auto") -> list[Contender]:
    """Everything that the folder `peers` has this model for. `speculation` is Inkstream's."""
    stem = peers / model
    found = []
    command: list[str | Path]
    for bits in (16, 8):
        command = [sys.executable, "-m", "inkstream_cli", "serve", stem, f"--precision={bits}"]
        command.append(f"--speculation={speculation}")
        found.append(Contender("Inkstream", bits, partial(_server, command, "generate")))
    for bits, kind in [(16, "F16"), (8, "Q8_0")]:
        for setting, flags in LLAMA_SLOTS.items():
            command = [peers / "llama/bin/llama-server", "-m", f"{stem}-{kind}.gguf", "-t", THREADS]
            start = partial(_server, [*command, *flags.split()], "openai")
            found.append(Contender(f"llama-server {kind}", bits, start, setting))
    libraries = [
        ("OpenVINO GenAI fp16", 16, ["openvino", f"{stem}-ov-fp16"]),
        ("OpenVINO GenAI int8", 8, ["openvino", f"{stem}-ov-int8"]),
        ("CTranslate2 float32", 16, ["ctranslate2", f"{stem}-ct2", "float32"]),
        ("CTranslate2 int8", 8, ["ctranslate2", f"{stem}-ct2", "int8"]),
        ("transformers float32", 16, ["transformers", str(stem)]),
    ]
    for name, bits, (peer, folder, *settings) in libraries:
        if Path(folder).exists():
            script = Path(__file__).with_name("library_peers.py")
            command = [peers / "venv/bin/python", script, peer, folder, *settings]
            found.append(Contender(name, bits, partial(_library, command)))
    return found


@contextmanager
def listening(command: list[str | Path]) -> Iterator[str]:
    """Start a server on a free port of loopback, and give its URL once it is healthy."""
    with bind("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _await_health(url, server)
            yield url
        finally:
            server.terminate()


@contextmanager
def _server(command: list[str | Path], api: Api) -> Iterator[Timer]:
    with listening(command) as url:

        def timer(workload: Workload, text: list[int]) -> Timing:
            figures = uvloop.run(measure(Target(url, api, "model"), workload, text))
            return Timing(figures.tokens_per_second, figures.first_token_ms)

        yield timer


def _await_health(url: str, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health").is_success:
                return
        time.sleep(0.2)
    raise RuntimeError(f"this did not start: {server.args!r}")


@contextmanager
def _library(command: list[str | Path]) -> Iterator[Timer]:
    quiet = {"DO_NOT_TRACK": "1", "CI": "true", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | quiet) as peer:

        def timer(workload: Workload, text: list[int]) -> Timing:
            assert peer.stdin
            assert peer.stdout
            job = {
                "prompts": workload.prompts(text),
                "clients": workload.clients,
                "new_tokens": workload.new_tokens,
                "shared_tokens": workload.shared_tokens,
                "temperature": SAMPLING["temperature"],
                "top_k": SAMPLING["top_k"],
            }
            peer.stdin.write(json.dumps(job).encode() + b"\n")
            peer.stdin.flush()
            return Timing(*json.loads(peer.stdout.readline()))

        yield timer
