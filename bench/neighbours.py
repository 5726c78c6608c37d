"""Measures one stream's speed beside busy loops, with the default threads and with one.

    python bench/neighbours.py

The loops take every core, then one core, then leave. The two models take turns in each setting, so
that they see the same machine. Each answer must have the same bits as the first.
"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import typer

from inkstream import load

PROMPT = "Once upon a time"


@contextmanager
def busy_loops(cores: list[int]) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in cores]
    try:
        for loop, core in zip(loops, cores, strict=True):
            os.sched_setaffinity(loop.pid, {core})
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", tokens: int = 128, rounds: int = 5
) -> None:
    cores = sorted(os.sched_getaffinity(0))
    settings = {
        "quiet": [],
        "every core busy": cores,
        "just after they leave": [],
        "one core busy": cores[:1],
        "just after it leaves": [],
    }
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    answers = set()
    with load(model, device="cpu") as default, load(model, device="cpu", threads=1) as single:
        contenders = {"default": default, "one thread": single}
        for _ in range(rounds):
            for setting, busy in settings.items():
                with busy_loops(busy):
                    for name, contender in contenders.items():
                        began = time.perf_counter()
                        stream = contender.stream(
                            PROMPT, max_new_tokens=tokens, seed=1, logprobs=0, ignore_eos=True
                        )
                        answer = tuple((token.id, token.logprob) for token in stream)
                        speeds[setting, name].append(len(answer) / (time.perf_counter() - began))
                        answers.add(answer)
    if len(answers) > 1:
        raise SystemExit("the answers differ")
    print("tokens/s: median (least to most)")
    for (setting, name), values in speeds.items():
        spread = f"({min(values):.1f} to {max(values):.1f})"
        print(f"{setting:22} {name:11} {median(values):6.1f} {spread}")


if __name__ == "__main__":
    typer.run(main)
