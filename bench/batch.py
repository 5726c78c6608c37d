"""`inkstream batch`: its rate beside a server's on the crowd workload, and its peak memory.

python bench/batch.py rate [--model openai-community/gpt2]
python bench/batch.py memory [--model A_TINY_MODEL]
"""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import typer

from inkstream.checkpoints.tokenizer import read_tokenizer
from inkstream.settings import DEFAULT_MODEL
from inkstream_cli.benchmarking.measure import Target, measure
from inkstream_cli.benchmarking.workloads import SAMPLING, WARM_UP, WORKLOADS, read_corpus
from processes import listening

INKSTREAM = [sys.executable, "-m", "inkstream_cli"]

app = typer.Typer()


class Run(NamedTuple):
    seconds: float
    """From the loaded model to the last answer."""
    peak_mb: float


def run_batch(model: str, rows: Iterable[dict[str, Any]]) -> Run:
    with TemporaryDirectory() as folder:
        source, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        process = subprocess.Popen([*INKSTREAM, "batch", source, "--out", out, "--model", model])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode or '"error": {' in out.read_text():
            raise SystemExit("the batch has failed")
        # The job file is written just before the first row is read.
        seconds = out.stat().st_mtime - Path(f"{out}.job").stat().st_mtime
        return Run(seconds, usage.ru_maxrss / 1024)


@app.command()
def rate(model: str = DEFAULT_MODEL, rows: int = 64, rounds: int = 3) -> None:
    """The crowd workload's requests, to a server and as rows, in alternating rounds."""
    text = read_tokenizer(model).encode(read_corpus(None), add_special_tokens=False)
    crowd = replace(WORKLOADS["crowd"], requests=rows)
    options = SAMPLING | {"max_new_tokens": crowd.new_tokens}
    rates: dict[str, list[float]] = {"crowd": [], "batch": []}
    with listening([*INKSTREAM, "serve", model]) as (url, *_):
        target = Target(url, "openai", model, None)
        asyncio.run(measure(target, WARM_UP, text))
        for _ in range(rounds):
            rates["crowd"].append(asyncio.run(measure(target, crowd, text)).tokens_per_second)
            run = run_batch(model, ({"prompt": ids, **options} for ids in crowd.prompts(text)))
            rates["batch"].append(rows * crowd.new_tokens / run.seconds)
    for name, each in rates.items():
        print(f"{name}: {median(each):,.0f} tokens/s ({min(each):,.0f} to {max(each):,.0f})")


@app.command()
def memory(model: str = DEFAULT_MODEL) -> None:
    """The KV cache is one more bounded user of memory, so it is kept small."""
    os.environ["INKSTREAM_KV_CACHE_MB"] = "64"
    for count in (200, 2_000, 20_000):
        rows = ({"id": row, "prompt": f"Row {row}:", **SAMPLING} for row in range(count))
        print(f"{count:6,} rows: {run_batch(model, rows).peak_mb:,.0f} MB at the peak", flush=True)


if __name__ == "__main__":
    app()
