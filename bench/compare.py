"""Times Inkstream and its peers in interleaved rounds, and prints the ratios.

    python bench/compare.py PEERS [--model gpt2]... [--ik PROGRAM] [--results FILE] [--rounds 3]

docs/performance.md says what the folder PEERS holds.
"""

import signal
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import contenders
from contenders import CLASSES, Contender
from inkstream.checkpoints.tokenizer import read_tokenizer
from inkstream_cli.benchmarking.prompter import Prompter
from inkstream_cli.benchmarking.workloads import SMALL_WORKLOADS, WORKLOADS, Workload, read_corpus
from report import report
from results import Results
from rounds import Rounds

LARGE_MODELS = ("big",)

Shortlist = Mapping[str, Iterable[str]]
"""For each workload, the beginnings of the labels of the peers to time."""


def shortlisted(peers: Iterable[Contender], shortlist: Shortlist) -> Iterator[Contender]:
    for peer in peers:
        names = [
            name for name in peer.workloads if peer.label.startswith(tuple(shortlist.get(name, ())))
        ]
        if names:
            yield peer._replace(workloads=tuple(names))


def shortened(workload: Workload, requests: int | None) -> Workload:
    if requests and workload.clients == 1:
        return replace(workload, requests=min(requests, workload.requests))
    return workload


def main(
    peers: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    model: Annotated[list[str] | None, Option(help="A folder in PEERS. By default, gpt2.")] = None,
    ik: Annotated[Path | None, Option(exists=True, help="ik_llama.cpp's llama-server.")] = None,
    text: Annotated[Path | None, Option(help="The file to cut prompts from.")] = None,
    results: Annotated[
        Path | None, Option(help="Keep readings in this JSON Lines file, and take only new ones.")
    ] = None,
    rounds: int = 3,
    bits: Annotated[list[int] | None, Option(help="By default, 16, 8 and 4.")] = None,
    workload: Annotated[list[str] | None, Option(help="By default, all.")] = None,
    requests: Annotated[int | None, Option(help="The most in a workload of one client.")] = None,
    only: Annotated[
        list[str] | None, Option(help='The peers that begin so, as in "llama-server F16 1 slot".')
    ] = None,
    shortlist: Annotated[
        Path | None, Option(exists=True, help="A TOML file with an --only for each column.")
    ] = None,
    speculation: Annotated[str, Option(help="Inkstream's.")] = "auto",
    accuracy: bool = True,
    chart: Annotated[Path | None, Option(help="The SVG file to write.")] = None,
) -> None:
    if unknown := set(workload or ()) - WORKLOADS.keys():
        raise typer.BadParameter(f"no workload is called {min(unknown)!r}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contenders end too
    readings, corpus = Results(results), read_corpus(text)
    shortlists = tomllib.loads(shortlist.read_text("utf-8-sig")) if shortlist else {}
    failures = []
    for name in model or ["gpt2"]:
        stem = peers / name
        prompter = Prompter(read_tokenizer(stem), corpus)
        possible = prompter.possible(SMALL_WORKLOADS if name in LARGE_MODELS else WORKLOADS)
        rivals = shortlisted(
            contenders.peers(stem, possible, ik), dict.fromkeys(possible, only or [""])
        )
        if name in shortlists:
            rivals = shortlisted(rivals, shortlists[name])
        entrants = [each for each in rivals if each.bits in (bits or CLASSES)]
        classes = sorted({each.bits for each in entrants}, reverse=True)
        ours = contenders.inkstream(stem, possible, speculation)
        contested = tuple(
            key for key in possible if any(key in each.workloads for each in entrants)
        )
        entrants[:0] = [each._replace(workloads=contested) for each in ours if each.bits in classes]
        if accuracy:
            from divergence import add_divergences

            add_divergences(readings, stem, classes, prompter, corpus)
        chosen = {
            key: shortened(each, requests)
            for key, each in possible.items()
            if key in (workload or possible)
        }
        timing = Rounds(name, chosen, prompter, readings)
        timing.run(entrants, rounds)
        failures += [f"{each.label} at {each.bits} bits on {name}" for each in timing.failed]
    report(readings, chart)
    if failures:
        raise SystemExit(f"These failed: {', '.join(failures)}")


if __name__ == "__main__":
    typer.run(main)
