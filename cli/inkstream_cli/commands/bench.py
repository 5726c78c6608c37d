"""`inkstream bench`."""

import json
import random
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from inkstream.errors import InkstreamError
from inkstream.settings import DEFAULT_MODEL
from inkstream_cli.benchmarking.measure import Api, Figures, Target, measure, measure_prompts
from inkstream_cli.benchmarking.workloads import SMALL_WORKLOADS, WARM_UP, WORKLOADS, read_corpus

COLUMNS = ("tokens/s", "first token ms", "p99", "between tokens ms", "p99", "max")


def bench(
    url: Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.")],
    workloads: Annotated[
        list[str] | None,
        typer.Option(
            "--workload", metavar="|".join(WORKLOADS), help="By default, all that the model can do."
        ),
    ] = None,
    small: Annotated[
        bool, typer.Option("--small", help="Use the lighter workloads, for a large model.")
    ] = False,
    api: Annotated[Api, typer.Option(help="Use /v1/completions, or /generate.")] = "openai",
    model: Annotated[
        str, typer.Option(help="The model that is served, whose tokenizer cuts the prompts.")
    ] = DEFAULT_MODEL,
    text: Annotated[
        Path | None,
        typer.Option(help="A UTF-8 file to cut prompts from. By default, Python's own manual."),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="INKSTREAM_API_KEY", help="The server's key.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    from inkstream.checkpoints.tokenizer import read_tokenizer
    from inkstream_cli.benchmarking.prompter import Prompter

    known = SMALL_WORKLOADS if small else WORKLOADS
    if unknown := set(workloads or ()) - known.keys():
        kind = "small workload" if small else "workload"
        raise InkstreamError(f"no {kind} is called {min(unknown)!r}. Use: {', '.join(known)}")
    prompter = Prompter(read_tokenizer(model), read_corpus(text))
    run = random.getrandbits(32)
    prompts = {
        name: prompter.prompts(known[name], run) for name in workloads or prompter.possible(known)
    }
    target = Target(url, api, model, api_key)
    uvloop.run(measure(target, WARM_UP, prompter.text))
    results = {
        name: uvloop.run(measure_prompts(target, known[name], each))
        for name, each in prompts.items()
    }
    if as_json:
        print(json.dumps({name: asdict(figures) for name, figures in results.items()}))
    else:
        Console().print(_table(results))


def _table(results: dict[str, Figures]) -> Table:
    table = Table("workload", box=box.SIMPLE_HEAD)
    for column in COLUMNS:
        table.add_column(column, justify="right")
    for name, figures in results.items():
        table.add_row(name, *(f"{figure:,.1f}" for figure in astuple(figures)))
    return table
