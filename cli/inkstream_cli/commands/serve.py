"""`inkstream serve`."""

import gc
import logging
from typing import Annotated

import inkstream
from inkstream.errors import InkstreamError
from inkstream.settings import DEFAULT_MODEL, LoadSettings
from inkstream_cli.flags import Flags, Given, ModelArgument
from inkstream_server.settings import MAX_QUEUE, Settings, parse_keys

logger = logging.getLogger(__name__)

LOAD_DEFAULTS = {"max_queue": MAX_QUEUE}


def serve(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    serving: Annotated[Given, Flags(Settings, environment=True)],
    loading: Annotated[Given, Flags(LoadSettings, environment=True, shown_defaults=LOAD_DEFAULTS)],
) -> None:
    settings = Settings(**serving | {"api_keys": parse_keys(serving.get("api_keys"))})

    from inkstream_server.app import create_app
    from inkstream_server.hosting import server as hosting
    from inkstream_server.hosting.log_writer import logging_in_background

    with (
        hosting.exiting_on_sigterm(),
        hosting.bind(settings.host, settings.port) as listener,
        inkstream.load(model, **LOAD_DEFAULTS | loading) as loaded,
    ):
        server = hosting.create_server(create_app(loaded, settings))
        gc.freeze()  # or a full collection would pause every stream to walk through torch
        hosting.listen(listener)
        backend = loaded.engine.backend
        logger.info(
            "Serving %s at %s (%s, %s back end, precision %d, KV cache of %s tokens)",
            *(model, hosting.url_of(listener), backend.device, backend.name, backend.precision),
            f"{loaded.engine.lengths.kv_tokens:,}",
        )
        with logging_in_background():
            server.run([listener])
        if loaded.engine.failed:
            raise InkstreamError("the engine has failed, as the log above shows. Start it again")
