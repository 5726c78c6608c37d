"""How long small requests wait while one large request has the server.

python bench/fairness.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]
"""

import asyncio
import random
import sys
import time
from itertools import pairwise
from statistics import median
from typing import Any

import httpx
import typer

from processes import listening

MOST_PROBES = 12
SECONDS_BETWEEN_PROBES = 0.3


def prompt(length: int) -> list[int]:
    return random.choices(range(100, 10_000), k=length)


async def post(client: httpx.AsyncClient, **body: Any) -> float:
    """The seconds that a completion takes."""
    began = time.perf_counter()
    response = await client.post("/v1/completions", json={"ignore_eos": True, **body})
    response.raise_for_status()
    return time.perf_counter() - began


async def waits_behind(client: httpx.AsyncClient, **large: Any) -> list[float]:
    """The time of one-token requests that are sent one after another while `large` runs."""
    hog, waits = asyncio.create_task(post(client, **large)), list[float]()
    while not hog.done() and len(waits) < MOST_PROBES:
        await asyncio.sleep(SECONDS_BETWEEN_PROBES)
        waits.append(await post(client, prompt=prompt(16), max_tokens=1))
    await hog
    return waits


async def pauses_beside(client: httpx.AsyncClient, **large: Any) -> list[float]:
    """The time between a stream's tokens, from before `large` arrives until it is answered."""
    body = {"prompt": prompt(16), "max_new_tokens": 4000, "ignore_eos": True, "stream": True}
    hog, times = None, []
    async with client.stream("POST", "/generate", json=body) as response:
        async for _ in response.aiter_raw():
            times.append(time.perf_counter())
            hog = hog or asyncio.create_task(post(client, **large))
            if hog.done():
                hog.result()
                break
    return [later - earlier for earlier, later in pairwise(times)]


async def report(url: str) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=300) as client:
        longest = prompt(8000)
        cases = {
            "A request, alone": waits_behind(client, prompt=prompt(1), max_tokens=1),
            "A request, behind a prompt of 4,000": waits_behind(
                client, prompt=prompt(4000), max_tokens=1
            ),
            "A request, behind 64 sequences": waits_behind(
                client, prompt=[prompt(32) for _ in range(4)], n=16, max_tokens=100
            ),
            "A stream's pause, beside a prompt of 8,000": pauses_beside(
                client, prompt=longest, max_tokens=1
            ),
            "A stream's pause, beside 64 sequences at 8,000": pauses_beside(
                client, prompt=[longest] * 4, n=16, max_tokens=8
            ),
        }
        print("| What waits | Times measured | Median | Longest |\n| --- | ---: | ---: | ---: |")
        for name, case in cases.items():
            ms = [1000 * seconds for seconds in await case]
            print(f"| {name} | {len(ms)} | {median(ms):.0f} ms | {max(ms):.0f} ms |", flush=True)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with listening([sys.executable, "-m", "inkstream_cli", "serve", model]) as (url, *_):
        asyncio.run(report(url))


if __name__ == "__main__":
    typer.run(main)
