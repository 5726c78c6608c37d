"""`inkstream serve`."""

import gc
import logging
import math
from typing import Annotated, Literal

import typer

from inkstream.errors import InkstreamError
from inkstream.language_model import load
from inkstream.settings import DEFAULT_MODEL
from inkstream_cli.flags import MODEL_HELP, DeviceFlag, PrecisionFlag, ThreadsFlag, setting
from inkstream_server.app import create_app
from inkstream_server.hosting.log_writer import logging_in_background
from inkstream_server.hosting.server import bind, create_server, exiting_on_sigterm, listen, url_of
from inkstream_server.settings import Settings, parse_keys

logger = logging.getLogger(__name__)


def serve(
    model: Annotated[
        str, typer.Argument(envvar="INKSTREAM_MODEL", help=MODEL_HELP)
    ] = DEFAULT_MODEL,
    host: Annotated[str, setting("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, setting("port", "0 picks a free one.", min=0, max=65535)] = 8000,
    device: DeviceFlag = "auto",
    precision: PrecisionFlag = 16,
    threads: ThreadsFlag = None,
    max_batch: Annotated[
        int | None, setting("max-batch", "Sequences that run at once.", min=1)
    ] = None,
    max_queue: Annotated[
        int, setting("max-queue", "Sequences that may wait beyond those.", min=0)
    ] = 256,
    kv_cache_mb: Annotated[
        int | None, setting("kv-cache-mb", "The most memory for keys and values.", min=1)
    ] = None,
    api_keys: Annotated[
        list[str] | None,
        typer.Option(
            "--api-key",
            help="Require this bearer token. May be repeated. Or set INKSTREAM_API_KEY.",
        ),
    ] = None,
    cors_origins: Annotated[
        list[str] | None, setting("cors-origin", "Allow web pages from here. May be repeated.")
    ] = None,
    drain_seconds: Annotated[
        float, setting("drain-seconds", "How long requests may go on after SIGTERM.", min=0)
    ] = 30,
    prefix_cache: Annotated[
        Literal["auto", "on", "off"],
        setting("prefix-cache", "auto: within each API key, or on loopback."),
    ] = "auto",
) -> None:
    """Serve a model over HTTP."""
    if not math.isfinite(drain_seconds):
        raise InkstreamError("--drain-seconds is not a finite number. Give one, such as 30")
    settings = Settings(
        host=host,
        api_keys=parse_keys(api_keys),
        cors_origins=tuple(cors_origins or ()),
        prefix_cache=prefix_cache,
        drain_seconds=drain_seconds,
    )
    with (
        exiting_on_sigterm(),
        bind(host, port) as listener,
        load(
            model,
            device=device,
            precision=precision,
            threads=threads,
            max_batch=max_batch,
            max_queue=max_queue,
            kv_cache_mb=kv_cache_mb,
        ) as loaded,
    ):
        server = create_server(create_app(loaded, settings))
        gc.freeze()  # or a full collection would pause every stream to walk through torch
        listen(listener)
        backend = loaded.engine.backend
        logger.info(
            "Serving %s at %s (%s, %s back end, precision %d)",
            *(model, url_of(listener), backend.device, backend.name, backend.precision),
        )
        with logging_in_background():
            server.run([listener])
        if loaded.engine.failed:
            raise InkstreamError("the engine has failed, as the log above shows. Start it again")
