"""Times Inkstream and every peer in turn, several times over, and prints the ratios.

    python bench/compare.py PEERS_FOLDER [--model gpt2] [--text FILE] [--rounds 3] [--chart FILE]

docs/performance.md says what the folder holds.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import typer

from accuracy import report_accuracy
from chart import Bar, draw_chart
from contenders import Contender, contenders
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream_cli.benchmarking.workloads import WARM_UP, WORKLOADS, read_corpus

IN_THE_RUNNING = 0.75
"""A peer with less than this share of the best peer's speed on a workload is not timed again."""

Speeds = dict[tuple[Contender, str], list[float]]
"""By contender and workload: tokens/s, or for `long` first tokens/s, so that more is better."""


def run_rounds(entrants: list[Contender], text: list[int], rounds: int) -> Speeds:
    speeds: Speeds = defaultdict(list)
    for finished in range(rounds):
        for entrant in entrants:
            names = [name for name in WORKLOADS if not finished or _rerun(speeds, entrant, name)]
            if entrant.setting == "1 slot" and "crowd" in names:
                names.remove("crowd")  # one at a time is the solo rate, at great length
            if not names:
                continue
            with entrant.start() as timer:
                timer(WARM_UP, text)
                for name in names:
                    rate, first_token_ms = timer(WORKLOADS[name], text)
                    speeds[entrant, name].append(1000 / first_token_ms if name == "long" else rate)
                    figure = _figure(name, speeds[entrant, name][-1])
                    print(
                        entrant.name, entrant.bits, entrant.setting, name, figure, file=sys.stderr
                    )
    return speeds


def _rerun(speeds: Speeds, entrant: Contender, workload: str) -> bool:
    own = speeds.get((entrant, workload), [0.0])
    return max(own) >= IN_THE_RUNNING * _best_peer(_table(speeds, entrant.bits), workload)


def _table(speeds: Speeds, bits: int) -> dict[str, dict[str, float]]:
    """Each name's median speed on each workload, at its best setting."""
    table: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(WORKLOADS, 0.0))
    for (entrant, workload), runs in speeds.items():
        if entrant.bits == bits:
            table[entrant.name][workload] = max(table[entrant.name][workload], median(runs))
    return table


def _best_peer(table: dict[str, dict[str, float]], workload: str) -> float:
    return max(row[workload] for name, row in table.items() if name != "Inkstream")


def _figure(workload: str, speed: float) -> str:
    return f"{1000 / speed:,.0f} ms" if workload == "long" else f"{speed:,.0f}"


def print_table(table: dict[str, dict[str, float]], bits: int) -> None:
    print(f"\n| {bits}-bit class |", " | ".join(WORKLOADS), "|")
    print("| --- |" + " ---: |" * len(WORKLOADS))
    for name, row in table.items():
        print(f"| {name} |", " | ".join(_figure(*cell) for cell in row.items()), "|")
    ratios = (table["Inkstream"][name] / _best_peer(table, name) for name in WORKLOADS)
    print("| over the best peer |", " | ".join(f"**{ratio:.2f}x**" for ratio in ratios), "|")


def main(
    peers: Path,
    model: str = "gpt2",
    text: Path | None = None,
    rounds: int = 3,
    only: list[str] | None = None,
    chart: Path | None = None,
) -> None:
    """--only keeps the peers whose names begin so."""
    checkpoint = read_checkpoint(peers / model)
    tokens = checkpoint.tokenizer.encode(read_corpus(text), add_special_tokens=False)
    wanted = ("Inkstream", *(only or [""]))
    entrants = [each for each in contenders(peers, model) if each.name.startswith(wanted)]
    speeds = run_rounds(entrants, tokens, rounds)
    for bits in (16, 8):
        print_table(_table(speeds, bits), bits)
    print()
    report_accuracy(checkpoint, tokens)
    if chart:
        table = _table(speeds, 16)
        panels = {
            workload: [
                Bar(name, row[workload], _figure(workload, row[workload]))
                for name, row in table.items()
            ]
            for workload in WORKLOADS
        }
        chart.write_text(draw_chart(panels))


if __name__ == "__main__":
    typer.run(main)
