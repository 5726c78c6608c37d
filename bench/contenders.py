"""Inkstream and its peers: what there is for a model, and the settings worth trying."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inkstream_cli.benchmarking.workloads import Workload
from processes import Command, Process, library, server
from results import OURS

THREADS = str(len(os.sched_getaffinity(0)))
CLASSES = (16, 8, 4)
GGUF_BITS = {"F16": 16, "Q8_0": 8, "Q4_0": 4, "Q4_K_M": 4}
DRAFTS = {"big": "smol-Q8_0.gguf"}
CONTEXT_STEP = 256
"""llama.cpp rounds a slot's context to this."""


class Contender(NamedTuple):
    name: str
    bits: int
    """The class it competes in. Float32 counts as 16."""
    setting: str
    """Of one name's settings, the best counts."""
    workloads: tuple[str, ...]
    """Those that the setting suits."""
    start: Callable[[], AbstractContextManager[Process]]

    @property
    def label(self) -> str:
        return f"{self.name} {self.setting}".strip()


class GgufServer(NamedTuple):
    name: str
    command: Command
    batching: Mapping[str, str]
    """The flags of each way to run several slots."""
    drafting: Mapping[str, str]


def inkstream(stem: Path, workloads: Mapping[str, Workload], speculation: str) -> list[Contender]:
    """`stem` is the model's folder. The peers' files lie beside it, and begin with its name."""
    serve: Command = [sys.executable, "-m", "inkstream_cli", "serve", stem]
    serve.append(f"--speculation={speculation}")
    return [
        Contender(
            OURS,
            bits,
            "",
            tuple(workloads),
            partial(server, [*serve, f"--precision={bits}"], "generate"),
        )
        for bits in CLASSES
    ]


def peers(stem: Path, workloads: Mapping[str, Workload], ik: Path | None) -> Iterator[Contender]:
    """Every peer that has its files for this model. `ik` is ik_llama.cpp's llama-server."""
    for program in _gguf_servers(stem, ik):
        for kind, bits in GGUF_BITS.items():
            if (file := gguf_of(stem, kind)).exists():
                for setting, flags, suited in _settings(program, stem, workloads):
                    command = [*program.command, "-m", file, *flags]
                    start = partial(server, command, "openai")
                    yield Contender(f"{program.name} {kind}", bits, setting, suited, start)
    libraries = [
        ("OpenVINO GenAI fp16", 16, ["openvino", f"{stem}-ov-fp16"]),
        ("OpenVINO GenAI int8", 8, ["openvino", f"{stem}-ov-int8"]),
        ("CTranslate2 float32", 16, ["ctranslate2", f"{stem}-ct2", "float32"]),
        ("CTranslate2 int8", 8, ["ctranslate2", f"{stem}-ct2", "int8"]),
        ("transformers float32", 16, ["transformers", str(stem)]),
    ]
    script = Path(__file__).with_name("library_peers.py")
    for name, bits, (peer, folder, *settings) in libraries:
        if Path(folder).exists():
            command = [stem.parent / "venv/bin/python", script, peer, folder, *settings]
            yield Contender(name, bits, "", tuple(workloads), partial(library, command))


def gguf_of(stem: Path, kind: str) -> Path:
    return stem.with_name(f"{stem.name}-{kind}.gguf")


def _gguf_servers(stem: Path, ik: Path | None) -> Iterator[GgufServer]:
    # Saving each finished prompt in memory costs both of them time, and no prompt comes twice.
    common = ["-t", THREADS, "--cache-ram", "0"]
    yield GgufServer(
        "llama-server",
        [stem.parent / "llama/bin/llama-server", *common],
        batching={"apart": "", "unified": "-kvu"},
        drafting={
            "greedy draft": "--spec-type draft-simple",
            "sampled draft": "--spec-type draft-simple --spec-draft-sampling probabilistic",
        },
    )
    if ik and stem.name != "gpt2":  # which it cannot read
        yield GgufServer(
            "ik_llama.cpp",
            [ik, "-rtr", *common],
            batching={"unified": ""},
            drafting={"greedy draft": "--spec-type draft:n_max=3,p_min=0"},
        )


def _settings(
    program: GgufServer, stem: Path, workloads: Mapping[str, Workload]
) -> Iterator[tuple[str, Command, tuple[str, ...]]]:
    """Each setting's name, its flags, and the workloads that it suits."""
    for slots in sorted({count for each in workloads.values() for count in _slot_counts(each)}):
        suited = {name: each for name, each in workloads.items() if slots in _slot_counts(each)}
        longest = max(
            each.shared_tokens + each.prompt_tokens + each.new_tokens for each in suited.values()
        )
        context = slots * (longest // CONTEXT_STEP + 1) * CONTEXT_STEP
        size = f"-np {slots} -c {context}".split()
        if slots > 1:
            for way, flags in program.batching.items():
                yield f"{slots} slots {way}", [*size, *flags.split()], tuple(suited)
            continue
        yield "1 slot", [*size], tuple(suited)
        if draft := DRAFTS.get(stem.name):
            for way, flags in program.drafting.items():
                yield way, [*size, "-md", stem.with_name(draft), *flags.split()], ("chat", "solo")


def _slot_counts(workload: Workload) -> set[int]:
    """Each slot reads a shared beginning for itself, so fewer slots than clients can be faster."""
    return {1, 4, workload.clients} if workload.shared_tokens else {workload.clients}
