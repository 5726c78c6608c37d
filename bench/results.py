"""A comparison's readings. Each is a line of JSON, which is written as soon as it is taken."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

OURS = "Inkstream"
START, RESIDENT, DIVERGENCE = "start_seconds", "resident_mib", "mean_kl"
ONE_STREAM = ("chat", "solo")
"""The first of these that a model has is its figure for one stream."""


class Reading(NamedTuple):
    model: str
    bits: int
    name: str
    setting: str
    figure: str
    """A workload's name, or START, RESIDENT or DIVERGENCE."""
    round: int
    value: float
    """For a workload, more is better: tokens/s, or for `long` first tokens/s."""


class Standing(NamedTuple):
    """How one name did on a workload, at its best setting."""

    speed: float
    rounds: int
    setting: str


class Results:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        lines = file.read_text("utf-8-sig").splitlines() if file and file.exists() else []
        self.readings = [Reading(**json.loads(line)) for line in lines if line.strip()]

    def add(self, reading: Reading) -> None:
        self.readings.append(reading)
        if self._file:
            with self._file.open("a", encoding="utf-8") as file:
                print(json.dumps(reading._asdict()), file=file)

    def where(self, **fields: object) -> list[Reading]:
        return [
            each
            for each in self.readings
            if all(getattr(each, field) == value for field, value in fields.items())
        ]

    def values(self, **fields: object) -> list[float]:
        return [each.value for each in self.where(**fields)]

    def standings(self, model: str, bits: int, workload: str) -> dict[str, Standing]:
        """By name, with Inkstream first."""
        speeds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for each in self.where(model=model, bits=bits, figure=workload):
            speeds[each.name][each.setting].append(each.value)
        return {
            name: max(
                Standing(median(runs), len(runs), setting) for setting, runs in speeds[name].items()
            )
            for name in sorted(speeds, key=lambda name: name != OURS)
        }


def best_peer(standings: dict[str, Standing]) -> float:
    """Its speed, or 0 if no peer has been timed."""
    return max((each.speed for name, each in standings.items() if name != OURS), default=0)


def shown(workload: str, speed: float) -> str:
    if workload == "long":
        return f"{1000 / speed:,.0f} ms"
    return f"{speed:,.0f}" if speed >= 50 else f"{speed:.1f}"
