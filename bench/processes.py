"""Starts a contender, whether a server or a library, and times it."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import uvloop

from inkstream_cli.benchmarking.measure import Api, Target, measure_prompts
from inkstream_cli.benchmarking.workloads import SAMPLING, Workload
from inkstream_server.hosting.server import bind

START_SECONDS = 600
POLL_SECONDS = 0.02

Command = list[str | Path]


class Timing(NamedTuple):
    tokens_per_second: float
    first_token_ms: float


class Process(NamedTuple):
    pid: int
    start_seconds: float
    time: Callable[[Workload, list[list[int]]], Timing]


class Listener(NamedTuple):
    url: str
    pid: int
    start_seconds: float
    """From the command to a 200 from /health."""


@contextmanager
def listening(command: Command) -> Iterator[Listener]:
    """Start a server on a free port of loopback, and wait until it is healthy."""
    with bind("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    quiet = subprocess.DEVNULL
    with httpx.Client(base_url=url, trust_env=False) as http:
        began = time.monotonic()
        with subprocess.Popen(command, stdout=quiet, stderr=quiet) as child:
            try:
                _await_health(http, child)
                yield Listener(url, child.pid, time.monotonic() - began)
            finally:
                child.kill()


def _await_health(http: httpx.Client, child: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if http.get("/health").is_success:
                return
        time.sleep(POLL_SECONDS)
    raise ChildProcessError(f"this did not start: {child.args!r}")


@contextmanager
def server(command: Command, api: Api) -> Iterator[Process]:
    with listening(command) as listener:

        def timer(workload: Workload, prompts: list[list[int]]) -> Timing:
            figures = uvloop.run(
                measure_prompts(Target(listener.url, api, "model"), workload, prompts)
            )
            return Timing(figures.tokens_per_second, figures.first_token_ms)

        yield Process(listener.pid, listener.start_seconds, timer)


@contextmanager
def library(command: Command) -> Iterator[Process]:
    """`command` runs library_peers.py."""
    quiet = {"DO_NOT_TRACK": "1", "CI": "true", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    pipe, began = subprocess.PIPE, time.monotonic()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | quiet) as child:

        def answer() -> bytes:
            assert child.stdout
            if not (line := child.stdout.readline()):
                raise ChildProcessError(f"this has ended: {child.args!r}")
            return line

        def timer(workload: Workload, prompts: list[list[int]]) -> Timing:
            assert child.stdin
            job = {
                "prompts": prompts,
                "clients": workload.clients,
                "new_tokens": workload.new_tokens,
                "shared_tokens": workload.shared_tokens,
                "temperature": SAMPLING["temperature"],
                "top_k": SAMPLING["top_k"],
            }
            child.stdin.write(json.dumps(job).encode() + b"\n")
            child.stdin.flush()
            return Timing(*json.loads(answer()))

        try:
            answer()
            yield Process(child.pid, time.monotonic() - began, timer)
        finally:
            child.kill()
