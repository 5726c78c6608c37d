"""`inkstream bench`."""

import json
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
from inkstream_cli.benchmarking.measure import Api, Figures, Target, measure
from inkstream_cli.benchmarking.workloads import WARM_UP, WORKLOADS, read_corpus

COLUMNS = ("tokens/s", "first token ms", "p99", "between tokens ms", "p99", "max")


def bench(
    url: Annotated[str, typer.Argument(help="The server, such as http://127.0.0.1:8000.")],
    workloads: Annotated[
        list[str] | None,
        typer.Option("--workload", metavar="|".join(WORKLOADS), help="By default, all."),
    ] = None,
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

    if unknown := set(workloads or ()) - WORKLOADS.keys():
        raise InkstreamError(f"no workload is called {min(unknown)!r}. Use: {', '.join(WORKLOADS)}")
    tokens = read_tokenizer(model).encode(read_corpus(text), add_special_tokens=False)
    target = Target(url, api, model, api_key)
    uvloop.run(measure(target, WARM_UP, tokens))
    results = {
        name: uvloop.run(measure(target, WORKLOADS[name], tokens))
        for name in workloads or WORKLOADS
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
