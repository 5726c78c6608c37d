"""`inkstream batch`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import inkstream
from inkstream.errors import InkstreamError
from inkstream.settings import DEFAULT_MODEL, LoadSettings
from inkstream_cli.batching.output import open_output
from inkstream_cli.batching.rows import read_rows, survey
from inkstream_cli.flags import Flags, Given, ModelFlag
from inkstream_cli.terminal import remark
from inkstream_server.settings import AppSettings


def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="A request on each line.")],
    out: Annotated[Path, typer.Option(help="Gets an answer on each line. A run resumes in it.")],
    model: ModelFlag = DEFAULT_MODEL,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, and replace --out.")
    ] = False,
    *,
    serving: Annotated[Given, Flags(AppSettings, only=("defaults",), environment=True)],
    loading: Annotated[Given, Flags(LoadSettings, without=("max_queue",), environment=True)],
) -> None:
    defaults, settings = AppSettings(**serving).defaults, LoadSettings.checked(**loading)
    total, digest = survey(source)
    # Whatever would change the answers. The names are for a message.
    job = {
        "input": digest,
        "`model`": model,
        "`precision`": settings.precision,
        "`defaults`": defaults,
        "`chat_template`": str(settings.chat_template or ""),
    }
    rows = read_rows(source)
    with open_output(out, source) as output, closing(rows):
        if not overwrite:
            output.resume(job, rows)
        if output.done:
            remark(f"Rows that were answered before: {output.done:,} of {total:,}.")
        if output.done < total or not total:
            from inkstream_cli.batching.answers import answer_rows
            from inkstream_server.serving.defaults import Defaults

            with inkstream.load(model, **loading) as loaded, _progress_bar() as bar:
                loaded.require("generate")
                if not output.done:
                    output.begin(job)
                task = bar.add_task("Rows", total=total, completed=output.done)
                for answer in answer_rows(loaded, Defaults(loaded.card, defaults), rows):
                    output.append(answer)
                    bar.advance(task)
    if total and output.failed == total:
        raise InkstreamError(f"every row has failed. The reasons are in {out}")
    remark(f"Rows in {out}: {output.done:,}. With an error: {output.failed:,}.")


def _progress_bar() -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        disable=not sys.stderr.isatty(),
    )
