"""`inkstream serve`."""

import gc
import logging
import os
from contextlib import ExitStack
from typing import Annotated

import typer

from inkstream.errors import InkstreamError
from inkstream.settings import DEFAULT_MODEL, LoadSettings
from inkstream_cli.flags import MODEL_HELP, Flags, Given
from inkstream_server.settings import MAX_QUEUE, Settings, is_folder, parse_keys, parse_models

logger = logging.getLogger(__name__)

LOAD_DEFAULTS = {"max_queue": MAX_QUEUE}
STARTING_GC_THRESHOLD = 200_000
"""Imports make many objects and little garbage, and collecting would take a tenth of a start."""

ModelsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[[NAME=]MODEL]...",
        help=f"{MODEL_HELP} NAME is what clients call it.  "
        f"[env var: INKSTREAM_MODEL; default: {DEFAULT_MODEL}]",
    ),
]


def serve(
    models: ModelsArgument = None,
    *,
    serving: Annotated[Given, Flags(Settings, environment=True)],
    loading: Annotated[Given, Flags(LoadSettings, environment=True, shown_defaults=LOAD_DEFAULTS)],
) -> None:
    settings = Settings(**serving | {"api_keys": parse_keys(serving.get("api_keys"))})
    sources = parse_models(models or _models_in_environment() or [DEFAULT_MODEL])

    usual = gc.get_threshold()
    gc.set_threshold(STARTING_GC_THRESHOLD)
    from inkstream_cli.restart import load_or_restart
    from inkstream_server.app import create_app
    from inkstream_server.hosting import server as hosting
    from inkstream_server.hosting.log_writer import logging_in_background

    with (
        hosting.exiting_on_sigterm(),
        hosting.bind(settings.host, settings.port) as listener,
        ExitStack() as closing,
    ):
        loaded = load_or_restart(sources, **LOAD_DEFAULTS | loading)
        for model in loaded.values():
            closing.enter_context(model)
        if all(model.job == "embed" for model in loaded.values()):
            _refuse_generation_settings(serving | loading)
        server = hosting.create_server(create_app(loaded, settings))
        gc.freeze()  # or a full collection would pause every stream to walk through the libraries
        gc.set_threshold(*usual)
        hosting.listen(listener)
        for name, model in loaded.items():
            backend = model.engine.backend
            logger.info(
                "Serving %s at %s (%s, %s back end, precision %d, KV cache of %s tokens)",
                name if name == sources[name] else f"{sources[name]} as {name}",
                *(hosting.url_of(listener), backend.device, backend.name, backend.precision),
                f"{model.engine.lengths.kv_tokens:,}",
            )
        with logging_in_background():
            server.run([listener])
        if any(model.engine.failed for model in loaded.values()):
            raise InkstreamError("the engine has failed, as the log above shows. Start it again")


def _refuse_generation_settings(given: Given) -> None:
    for name in ("defaults", "chat_template"):
        if given.get(name):
            raise InkstreamError(f"`{name}` is for a model that generates, and none is served")


def _models_in_environment() -> list[str]:
    """Spaces separate models, unless the whole value is a folder."""
    value = os.environ.get("INKSTREAM_MODEL", "")
    return [value] if is_folder(value) else value.split()
