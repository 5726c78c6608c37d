"""Replicas of the app on Ray Serve, each with engines of its own. See deploy/ray.yaml.

Ray's defaults suit a handler that takes one request at a time. Here every limit and target is
derived from the engine's batch instead.
"""

import gc
import logging
from typing import Annotated, Self

import ray
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from ray import serve
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inkstream.errors import EngineError, InkstreamError
from inkstream.settings import DEFAULT_MODEL, MAX_BATCH, LoadSettings
from inkstream.together import load_together
from inkstream_server.app import create_app
from inkstream_server.http.request_log import ID_HEADER
from inkstream_server.settings import MAX_QUEUE, AppSettings, Settings, parse_keys, parse_models

UNKNOWN_HOST = "0.0.0.0"
"""A replica cannot see where Ray's proxy listens, so it assumes that strangers can reach it."""
HEALTH_CHECK_SECONDS = 2
"""Ray routes to a replica until it has failed three checks."""


class Arguments(LoadSettings, AppSettings):
    """The `args` of a Ray Serve config. Keys are not among them, as Ray shows these to all."""

    model: str | Annotated[list[str], Field(min_length=1)] = DEFAULT_MODEL
    """[NAME=]MODEL, or a list of them."""
    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt = 1
    cpus: PositiveInt = 1
    gpu: bool = False
    max_queue: NonNegativeInt = MAX_QUEUE
    require_key: bool = True

    @model_validator(mode="after")
    def _check_resources(self) -> Self:
        if self.model_fields_set & {"device", "threads"}:
            raise ValueError("device and threads follow from what Ray reserves. Set gpu and cpus")
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"max_replicas must be at least min_replicas, {self.min_replicas}")
        return self

    @property
    def entries(self) -> list[str]:
        return [self.model] if isinstance(self.model, str) else self.model

    @property
    def batch(self) -> int:
        return self.max_batch or MAX_BATCH["cuda" if self.gpu else "cpu"]

    def settings(self) -> Settings:
        """With the keys of this process. A node that was given none must not serve without."""
        keys = parse_keys()
        if self.require_key and not keys:
            raise InkstreamError(
                "INKSTREAM_API_KEY is not set on this Ray node. Set it before Ray starts there, "
                "or put 'require_key: false' in args"
            )
        chosen = self.model_dump(include=set(AppSettings.model_fields))
        return Settings(host=UNKNOWN_HOST, api_keys=keys, **chosen)


class Replica:
    def __init__(self, arguments: Arguments) -> None:
        _log_through_ray()
        self._settings = arguments.settings()
        # What Ray reserved, which a config's `ray_actor_options` may have changed.
        context = ray.get_runtime_context()
        reserved = context.get_assigned_resources()  # type: ignore[no-untyped-call]
        chosen = arguments.model_dump(include=set(LoadSettings.model_fields)) | {
            "device": "cuda" if reserved.get("GPU") else "cpu",
            "threads": max(1, int(reserved.get("CPU", 0))),
            "max_batch": arguments.batch,
        }
        self._models = load_together(parse_models(arguments.entries), **chosen)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        name = serve.get_replica_context().replica_id.unique_id
        app = create_app(self._models, self._settings)
        gc.freeze()  # or a full collection would pause every stream to walk through torch
        return _signed(app, name)

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if not all(model.engine.healthy for model in self._models.values()):
            raise EngineError("the engine has stopped or is stuck")


def build(arguments: Arguments) -> serve.Application:
    """The `import_path` of a Ray Serve config."""
    # Above what the engines admit, so that a full one is still reached, and answers 429 at once.
    in_flight = 2 * len(arguments.entries) * (arguments.batch + arguments.max_queue)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        ray_actor_options={"num_cpus": arguments.cpus, "num_gpus": int(arguments.gpu)},
        max_ongoing_requests=in_flight,
        max_queued_requests=in_flight,
        autoscaling_config={
            "min_replicas": arguments.min_replicas,
            "max_replicas": arguments.max_replicas,
            # A replica takes a while to load, so it is started before the batches are full.
            "target_ongoing_requests": arguments.batch / 2,
        },
        health_check_period_s=HEALTH_CHECK_SECONDS,
        graceful_shutdown_timeout_s=arguments.drain_seconds,
        logging_config={"enable_access_log": False},  # the app logs each request itself
    )
    application: serve.Application = deployment.bind(arguments)
    return application


def _signed(app: ASGIApp, replica: str) -> ASGIApp:
    """Names the replica in each response, since /metrics and /health speak for one alone."""

    async def signed_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def sign(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["X-Replica"] = replica
                del headers[ID_HEADER]  # Ray's proxy adds it again
            await send(message)

        await app(scope, receive, sign)

    return signed_app


def _log_through_ray() -> None:
    """Only its own logger reaches a replica's log file, at the config's level and encoding."""
    for package in ("inkstream", "inkstream_server"):
        logging.getLogger(package).parent = logging.getLogger("ray.serve")
