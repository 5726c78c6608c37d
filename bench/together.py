"""Two models in one server, loaded at once and then in turn, in paired rounds.

python bench/together.py [FIRST SECOND] [--rounds 3]
"""

import asyncio
import sys
import time
from statistics import median
from typing import Annotated

import httpx
import typer
import uvloop

from inkstream.settings import DEFAULT_CHAT_MODEL
from inkstream_cli.benchmarking.measure import Figures, Target, measure
from inkstream_cli.benchmarking.workloads import WARM_UP, Workload, read_corpus
from processes import listening

STREAM = Workload(clients=1, requests=1, prompt_tokens=32, new_tokens=96)
CROWD = Workload(clients=16, requests=16, prompt_tokens=32, new_tokens=32)
PROMPT = Workload(clients=1, requests=1, prompt_tokens=896, new_tokens=1)
CASES = {
    "One stream each": (STREAM, STREAM),
    "16 clients each": (CROWD, CROWD),
    "One stream, and a prompt of 896": (STREAM, PROMPT),
}
CORPUS_CHARACTERS = 100_000


class Served:
    def __init__(self, url: str, name: str) -> None:
        self._target = Target(url, "openai", name)
        body = {"model": name, "prompt": read_corpus(None)[:CORPUS_CHARACTERS]}
        self._text = httpx.post(f"{url}/tokenize", json=body, trust_env=False).json()["tokens"]

    async def run(self, workload: Workload) -> Figures:
        return await measure(self._target, workload, self._text)


async def report(first: Served, second: Served, rounds: int) -> None:
    await asyncio.gather(first.run(WARM_UP), second.run(WARM_UP))
    print("| Load | In turn, s | At once, s | Rate at once, over in turn | Longest pause, ms |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, (one, other) in CASES.items():
        results = []
        for _ in range(rounds):
            began = time.perf_counter()
            await first.run(one)
            await second.run(other)
            between = time.perf_counter()
            figures, _ = await asyncio.gather(first.run(one), second.run(other))
            in_turn, at_once = between - began, time.perf_counter() - between
            results.append((in_turn, at_once, in_turn / at_once, figures.longest_pause_ms))
        columns = map(median, zip(*results, strict=True))
        print("| {} | {:.2f} | {:.2f} | {:.2f} | {:.0f} |".format(name, *columns), flush=True)


def main(
    first: Annotated[str, typer.Argument()] = "openai-community/gpt2",
    second: Annotated[str, typer.Argument()] = DEFAULT_CHAT_MODEL,
    rounds: int = 3,
) -> None:
    command = [sys.executable, "-m", "inkstream_cli", "serve", f"a={first}", f"b={second}"]
    with listening([*command]) as (url, *_):
        uvloop.run(report(Served(url, "a"), Served(url, "b"), rounds))


if __name__ == "__main__":
    typer.run(main)
