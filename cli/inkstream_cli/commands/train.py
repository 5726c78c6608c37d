"""`inkstream train`."""

import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from inkstream.errors import DeviceError
from inkstream.settings import LoadSettings
from inkstream.training.settings import TrainingSettings
from inkstream_cli.flags import Flags, Given

if TYPE_CHECKING:
    from inkstream.training.run import Run

INTERRUPTED = 130


def train(
    text_file: Annotated[Path, typer.Argument(help="The UTF-8 text to learn from.")],
    out: Annotated[Path, typer.Option(help="The folder to save the model in.")],
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model in --out.")
    ] = False,
    prompt: Annotated[
        str | None, typer.Option(help="Starts the final sample. By default, the first line.")
    ] = None,
    *,
    settings: Annotated[Given, Flags(TrainingSettings)],
    machine: Annotated[Given, Flags(LoadSettings, only=("device", "threads"), environment=True)],
) -> None:
    import torch

    from inkstream.machine import default_threads
    from inkstream.training.run import open_run

    asked = LoadSettings.checked(**machine)
    torch.set_num_threads(asked.threads or default_threads())
    with (
        _explaining_memory(),
        open_run(
            text_file,
            out,
            resume=resume,
            overwrite=overwrite,
            device=asked.device,
            prompt=prompt,
            **settings,
        ) as run,
    ):
        _introduce(run)
        if not _follow(run):
            again = shlex.join(["inkstream", "train", str(text_file), "--out", str(out)])
            print(f"Saved at step {run.trainer.step}. Continue with: {again} --resume")
            raise typer.Exit(INTERRUPTED)
        best = run.folder.best()
        print(f"\n{run.sample()}\n")
        print(f"The best validation loss was {best.validation_loss:.4f}, at step {best.step}.")
        print(f"Serve that model with: {shlex.join(['inkstream', 'serve', str(out)])}")


def _introduce(run: "Run") -> None:
    trainer = run.trainer
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    print(
        f"{len(trainer.corpus.ids):,} characters, vocabulary {len(trainer.corpus.alphabet):,}, "
        f"{parameters:,} parameters, on {trainer.device}"
    )
    if trainer.step:
        print(f"Resuming from step {trainer.step}")


def _follow(run: "Run") -> bool:
    """Show a line for each evaluation, and on a terminal a live one. False if interrupted."""
    settings = run.trainer.settings
    first, began, losses = run.trainer.step, time.perf_counter(), []
    with _stop_requests() as stop, Console().status("starting", refresh_per_second=4) as status:
        for report in run.steps():
            parts = [f"step {report.step:>{len(str(settings.steps))}}/{settings.steps}"]
            if evaluation := report.evaluation:
                mark = "*" if evaluation == run.best else " "
                parts.append(f"validation loss {evaluation.validation_loss:.4f}{mark}")
            if report.loss is None:
                began = time.perf_counter()
            else:
                losses.append(report.loss)
                pace = (report.step - first) / (time.perf_counter() - began)
                parts += [
                    f"loss {fmean(losses) if evaluation else report.loss:.4f}",
                    f"{pace * settings.batch_size * settings.context:,.0f} tokens/s",
                    f"{timedelta(seconds=round((settings.steps - report.step) / pace))} left",
                ]
            if evaluation:
                print("  ".join(parts), flush=True)
                losses.clear()
            else:
                status.update("  ".join(parts))
            if stop.is_set() and report.step < settings.steps:
                run.save()
                return False
    return True


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """A first Ctrl-C or SIGTERM lets the step finish and be saved. A second acts as usual."""
    stop = threading.Event()

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        stop.set()
        restore()

    usual = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        restore()


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch has no error type for it.
        if isinstance(error, RuntimeError) and "allocate" not in str(error):
            raise
        raise DeviceError(
            "training does not fit in memory. Lower --batch-size, --context or --dimension"
        ) from error
