"""A server's models: which of them answers a request, and whether all of them are well."""

import asyncio
from collections.abc import Mapping
from typing import Annotated

from fastapi import Depends, Request

from inkstream.engine.engine import Engine
from inkstream.errors import RequestError
from inkstream.language_model import EXAMPLE_EMBEDDER, LanguageModel
from inkstream_server.http.errors import LONGEST_QUOTED_NAME, HttpError
from inkstream_server.serving.info import Info, ModelEntry, Task, describe
from inkstream_server.serving.jobs import Jobs
from inkstream_server.serving.metrics import Metrics
from inkstream_server.serving.service import Service
from inkstream_server.settings import Settings

WATCHDOG_SECONDS = 1.0


class Catalog:
    """Made, used and closed on the event loop. `models` are by the names that clients use."""

    def __init__(self, models: Mapping[str, LanguageModel], settings: Settings) -> None:
        self.settings = settings
        self.jobs = Jobs()
        self.services = {
            name: Service(name, model, settings, self.jobs) for name, model in models.items()
        }
        self.metrics = Metrics({name: model.engine for name, model in models.items()})
        self._engines = [model.engine for model in models.values()]
        patience = max(engine.patience for engine in self._engines)
        for engine in self._engines:
            engine.patience = patience  # its step may have to wait for another model's longest
        self._watchdog = asyncio.create_task(self._watch())

    def choose(self, request: Request, name: str | None, task: Task | None = None) -> Service:
        """The model of that name, or else the first that can do the task.

        A server's only model answers to any name, so that clients work on their defaults.
        """
        # Those that generate come first, so that /tokenize and /generate choose the same one.
        services = sorted(self.services.values(), key=lambda each: "generate" not in each.tasks)
        able = [each for each in services if task is None or task in each.tasks]
        several = len(services) > 1
        service = self.named(name) if name and several else (able or services)[0]
        if several:
            request.state.model = service.name
        if task and service not in able:
            raise _unable(service, task, able)
        return service

    def named(self, name: str) -> Service:
        if name not in self.services:
            known = ", ".join(map(repr, self.services))
            problem = f"there is no model {name[:LONGEST_QUOTED_NAME]!r}. This server has {known}"
            raise HttpError(404, problem, "model", code="model_not_found")
        return self.services[name]

    def info(self, service: Service) -> Info:
        entries = [ModelEntry(name=name, tasks=each.tasks) for name, each in self.services.items()]
        return describe(service.name, service.model, self.settings, service.defaults, entries)

    @property
    def failed(self) -> bool:
        """Whether an engine has stopped for good without being asked to."""
        return any(engine.failed for engine in self._engines)

    def check_health(self) -> None:
        self.jobs.check_open()
        if not all(engine.healthy for engine in self._engines):
            raise HttpError(503, "the engine has stopped or is stuck")

    def close(self) -> None:
        self._watchdog.cancel()
        self.jobs.close()

    async def _watch(self) -> None:
        were_stuck: set[Engine] = set()
        while not self.failed:
            stuck = {engine for engine in self._engines if engine.stuck}
            # Twice in a row, since a process that has been suspended looks stuck as it wakes.
            for engine in stuck & were_stuck:
                engine.abandon()
            were_stuck = stuck
            self.jobs.end_oversized()
            await asyncio.sleep(WATCHDOG_SECONDS)


def _unable(service: Service, task: Task, able: list[Service]) -> HttpError | RequestError:
    if task == "embed":
        problem = "generates text, and makes no embeddings"
        remedy = f"Serve an embedding model beside it, such as {EXAMPLE_EMBEDDER}"
    elif "embed" in service.tasks:
        problem = "makes embeddings, and generates no text"
        remedy = "Use /v1/embeddings, or serve a language model beside it"
    else:
        problem, remedy = "has no chat template", "Use /v1/completions, or --chat-template"
        if not able:
            return RequestError(f"this model {problem}. {remedy}", "messages")
    if able:
        remedy = "Set model to " + " or ".join(repr(each.name) for each in able)
    return HttpError(400, f"the model {service.name!r} {problem}. {remedy}", "model")


async def _catalog(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    if request.method == "POST":
        catalog.jobs.check_open()
    return catalog


Models = Annotated[Catalog, Depends(_catalog)]
