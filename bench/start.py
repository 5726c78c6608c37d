"""How long `inkstream serve` takes to answer /health, and how much memory it holds.

    python bench/start.py [--rounds 5] [MODEL] [FLAG]...

The first start has an empty weight cache of its own, and the later ones use what it leaves. Start
the model once beforehand, so that neither downloading nor compiling is counted. Linux only.
"""

import argparse
import re
import subprocess
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx

from inkstream.settings import DEFAULT_MODEL
from memory import megabytes, settled


class Start(NamedTuple):
    seconds: float
    ready_mb: int
    idle_mb: int | None
    """After a request, and a pause."""


def start(http: httpx.Client, arguments: list[str], then_idle: bool) -> Start:
    began = time.perf_counter()
    command = ["inkstream", "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            url = next(
                found[0] for line in server.stderr if (found := re.search(r"http://\S+", line))
            )
            http.get(f"{url}/health").raise_for_status()
            ready = Start(time.perf_counter() - began, megabytes(server.pid, "VmRSS"), None)
            if not then_idle:
                return ready
            body = {"prompt": "Once upon a time", "max_new_tokens": 32, "ignore_eos": True}
            http.post(f"{url}/generate", json=body).raise_for_status()
            return ready._replace(idle_mb=settled(server.pid))
        finally:
            server.terminate()


def report(name: str, starts: list[Start]) -> None:
    seconds = [each.seconds for each in starts]
    print(
        f"{name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
        f"{starts[0].ready_mb} MiB when ready, {starts[0].idle_mb} MiB when idle",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    with TemporaryDirectory() as cache, httpx.Client(timeout=None, trust_env=False) as http:
        arguments = [given.model, *given.flags, "--weight-cache-dir", cache]
        report("First start", [start(http, arguments, then_idle=True)])
        print(f"Packed: {sum(each.stat().st_size for each in Path(cache).iterdir()) >> 20} MiB")
        report("Later starts", [start(http, arguments, not turn) for turn in range(given.rounds)])


if __name__ == "__main__":
    main()
