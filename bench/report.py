"""Makes Markdown tables and the chart from the readings that compare.py has kept.

python bench/report.py RESULTS [--chart FILE]
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from chart import Choice, draw_chart, labels
from inkstream_cli.benchmarking.workloads import WORKLOADS
from results import DIVERGENCE, ONE_STREAM, OURS, RESIDENT, START, Results, best_peer, shown

TITLES = {"gpt2": "GPT-2", "smol": "SmolLM2-135M", "big": "SmolLM2-1.7B"}


def report(results: Results, chart: Path | None) -> None:
    panels = {}
    for model in dict.fromkeys(each.model for each in results.readings):
        title = TITLES.get(model, model)
        workloads = [name for name in WORKLOADS if results.where(model=model, figure=name)]
        if one_stream := next((name for name in ONE_STREAM if name in workloads), None):
            choices = panels[f"{title}, {one_stream}"] = list(_choices(results, model, one_stream))
            heads = [title, one_stream, "Resident", "Mean KL", "Start"]
            _print_table(heads, ([each.name, *labels(each), _start(each)] for each in choices))
        if workloads:
            _print_table([title, *workloads], _speed_rows(results, model, workloads))
    if chart:
        chart.write_text(draw_chart(panels), encoding="utf-8")


def _classes(results: Results, model: str) -> list[int]:
    return sorted({each.bits for each in results.where(model=model)}, reverse=True)


def _named(name: str, bits: int) -> str:
    return f"{name}, {bits} bits" if name == OURS else name


def _choices(results: Results, model: str, workload: str) -> Iterator[Choice]:
    """The start is the quickest of those timed, since a first one fills caches."""
    for bits in _classes(results, model):
        for name, standing in results.standings(model, bits, workload).items():
            who = {"model": model, "bits": bits, "name": name, "setting": standing.setting}
            resident = results.values(**who, figure=RESIDENT)
            weights = name.split()[-1]
            divergences = results.values(model=model, bits=bits, name=weights, figure=DIVERGENCE)
            yield Choice(
                _named(name, bits) + (" + draft" if "draft" in standing.setting else ""),
                name == OURS,
                bits,
                standing.speed,
                median(resident) if resident else None,
                next(iter(divergences), None),
                min(results.values(**who, figure=START)),
            )


def _start(choice: Choice) -> str:
    return f"{choice.start_seconds:.1f} s"


def _speed_rows(results: Results, model: str, workloads: list[str]) -> Iterator[list[str]]:
    """Each median has its number of rounds in brackets."""
    for bits in _classes(results, model):
        columns = {name: results.standings(model, bits, name) for name in workloads}
        for name in dict.fromkeys(name for column in columns.values() for name in column):
            yield [_named(name, bits)] + [
                f"{shown(workload, column[name].speed)} ({column[name].rounds})"
                if name in column
                else ""
                for workload, column in columns.items()
            ]
        ratios = [
            f"**{column[OURS].speed / best:.2f}x**"
            if OURS in column and (best := best_peer(column))
            else ""
            for column in columns.values()
        ]
        if any(ratios):
            yield ["over the best peer", *ratios]


def _print_table(heads: list[str], rows: Iterable[list[str]]) -> None:
    for cells in [heads, ["---", *["---:"] * (len(heads) - 1)], *rows]:
        print("|", " | ".join(cells), "|")
    print()


def main(results: Annotated[Path, typer.Argument(exists=True)], chart: Path | None = None) -> None:
    report(Results(results), chart)


if __name__ == "__main__":
    typer.run(main)
