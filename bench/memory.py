"""How much memory the heaviest requests take beyond an idle server's, and how much they leave.

    python bench/memory.py [MODEL] [CASE]...

A server of its own runs on loopback, with a KV cache so small that filling it does not hide the
rest. Linux only: the peak is the kernel's own high-water mark, which is reset before each case.
"""

import json
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx

from inkstream.memory import IDLE_SECONDS
from inkstream_server.settings import MAX_BODY_BYTES

KV_CACHE_MB = 64
PROSE = "The river ran past the mill, and the miller kept its accounts. "
LONGEST_TEXT = MAX_BODY_BYTES - 100
MANY = {"prompt": ["a"] * 16, "n": 16, "seed": 1}


class Case(NamedTuple):
    path: str
    body: dict[str, object]
    clients: int = 1


def _scoring(prompts: int) -> dict[str, object]:
    return {"prompt": [[300] * 64] * prompts, "echo": True, "logprobs": 20, "max_tokens": 0}


CASES = {
    "prose": Case("/tokenize", {"prompt": (PROSE * 70_000)[:LONGEST_TEXT]}),
    "letters": Case("/tokenize", {"prompt": "a1" * (LONGEST_TEXT // 2)}),
    "word": Case("/tokenize", {"prompt": "qz" * (LONGEST_TEXT // 2)}),
    "crowd": Case("/tokenize", {"prompt": (PROSE * 70_000)[:LONGEST_TEXT]}, clients=40),
    "bias": Case(
        "/v1/completions",
        MANY | {"logit_bias": dict.fromkeys(range(49_000), 1), "presence_penalty": 1},
    ),
    "scoring": Case("/v1/completions", _scoring(256)),
    "scorers": Case("/v1/completions", _scoring(64), clients=5),
    "regex": Case("/v1/completions", MANY | {"regex": r"(\w+\s?){1,100}", "max_tokens": 64}),
}


def megabytes(process: int, field: str) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) // 1024


def settled(process: int) -> int:
    time.sleep(2 * IDLE_SECONDS)
    return megabytes(process, "VmRSS")


def send(http: httpx.Client, case: Case) -> Counter[int]:
    body = json.dumps(case.body)
    with ThreadPoolExecutor(case.clients) as pool:
        answers = [pool.submit(http.post, case.path, content=body) for _ in range(case.clients)]
    return Counter(answer.result().status_code for answer in answers)


def report(http: httpx.Client, process: int, names: list[str]) -> None:
    # This fills the KV cache, and has the vocabulary indexed for constraints.
    send(http, Case("/v1/completions", {"prompt": [[300] * 64] * 64}))
    send(http, Case("/generate", {"prompt": "a", "regex": "a"}))
    idle = settled(process)
    print(f"Idle: {idle} MiB. Beyond that:", flush=True)
    for name in names:
        Path(f"/proc/{process}/clear_refs").write_text("5")
        statuses = send(http, CASES[name])
        peak, left = megabytes(process, "VmHWM") - idle, settled(process) - idle
        print(f"{name:8} peak {peak:5} MiB, left {left:4} MiB, {dict(statuses)}", flush=True)


def main(model: str = "distilbert/distilgpt2", *names: str) -> None:
    command = ["inkstream", "serve", model, "--port", "0", "--kv-cache-mb", str(KV_CACHE_MB)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            url = next(
                found[0] for line in server.stderr if (found := re.search(r"http://\S+", line))
            )
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
                report(http, server.pid, list(names or CASES))
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
