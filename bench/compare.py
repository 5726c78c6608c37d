"""Times Inkstream and every peer in turn, several times over, and prints the ratios.

    python bench/compare.py PEERS_FOLDER [--model gpt2] [--text FILE] [--rounds 3] [--chart FILE]

docs/performance.md says what the folder holds.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

import typer

from accuracy import report_accuracy
from chart import Bar, draw_chart
from contenders import Contender, contenders
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream_cli.benchmarking.workloads import WARM_UP, WORKLOADS, Workload, read_corpus

IN_THE_RUNNING = 0.75
"""A peer with less than this share of the best peer's speed on a workload is not timed again."""

Speeds = dict[tuple[Contender, str], list[float]]
"""By contender and workload: tokens/s, or for `long` first tokens/s, so that more is better."""


def run_rounds(
    entrants: list[Contender], workloads: dict[str, Workload], text: list[int], rounds: int
) -> Speeds:
    speeds: Speeds = defaultdict(list)
    for finished in range(rounds):
        for entrant in entrants:
            names = [name for name in workloads if not finished or _rerun(speeds, entrant, name)]
            if entrant.setting == "1 slot" and "crowd" in names:
                names.remove("crowd")  # one at a time is the solo rate, at great length
            if not names:
                continue
            with entrant.start() as timer:
                timer(WARM_UP, text)
                for name in names:
                    rate, first_token_ms = timer(workloads[name], text)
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
    timed = [workload for _, workload in speeds]
    table: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(timed, 0.0))
    for (entrant, workload), runs in speeds.items():
        if entrant.bits == bits:
            table[entrant.name][workload] = max(table[entrant.name][workload], median(runs))
    return table


def _best_peer(table: dict[str, dict[str, float]], workload: str) -> float:
    return max(row[workload] for name, row in table.items() if name != "Inkstream")


def _figure(workload: str, speed: float) -> str:
    return f"{1000 / speed:,.0f} ms" if workload == "long" else f"{speed:,.0f}"


def print_table(table: dict[str, dict[str, float]], bits: int) -> None:
    ours = table["Inkstream"]
    print(f"\n| {bits}-bit class |", " | ".join(ours), "|")
    print("| --- |" + " ---: |" * len(ours))
    for name, row in table.items():
        print(f"| {name} |", " | ".join(_figure(*cell) for cell in row.items()), "|")
    ratios = (speed / _best_peer(table, name) for name, speed in ours.items())
    print("| over the best peer |", " | ".join(f"**{ratio:.2f}x**" for ratio in ratios), "|")


def _chosen(found: list[Contender], only: tuple[str, ...]) -> list[Contender]:
    """The peers that are wanted, and Inkstream in their classes."""
    ours = [each for each in found if each.name == "Inkstream"]
    peers = [each for each in found if each not in ours]
    peers = [each for each in peers if f"{each.name} {each.setting}".startswith(only)]
    return [each for each in ours if each.bits in {peer.bits for peer in peers}] + peers


def main(
    peers: Path,
    model: str = "gpt2",
    text: Path | None = None,
    rounds: int = 3,
    only: list[str] | None = None,
    workload: list[str] | None = None,
    requests: int | None = None,
    speculation: str = "auto",
    accuracy: bool = True,
    chart: Path | None = None,
) -> None:
    """--only keeps the peers that begin so, as in "llama" or "llama-server F16 1 slot".

    --requests shortens the workloads that have one client, and --speculation is Inkstream's.
    """
    workloads = {name: WORKLOADS[name] for name in workload or WORKLOADS}
    for name, each in workloads.items():
        if requests and each.clients == 1:
            workloads[name] = replace(each, requests=requests)
    checkpoint = read_checkpoint(peers / model)
    tokens = checkpoint.tokenizer.encode(read_corpus(text), add_special_tokens=False)
    entrants = _chosen(contenders(peers, model, speculation), tuple(only or [""]))
    speeds = run_rounds(entrants, workloads, tokens, rounds)
    for bits in dict.fromkeys(each.bits for each in entrants):
        print_table(_table(speeds, bits), bits)
    if accuracy:
        print()
        report_accuracy(checkpoint, tokens)
    if chart:
        table = _table(speeds, 16)
        panels = {
            panel: [
                Bar(name, row[panel], _figure(panel, row[panel])) for name, row in table.items()
            ]
            for panel in workloads
        }
        chart.write_text(draw_chart(panels))


if __name__ == "__main__":
    typer.run(main)
