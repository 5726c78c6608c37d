"""What the server is, and whether it is well."""

from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from inkstream_server.api.bodies import ModelQuery
from inkstream_server.serving.catalog import Models
from inkstream_server.serving.info import Info

router = APIRouter()


class Health(BaseModel):
    status: Literal["ok"]


@router.get("/health")
async def health(models: Models) -> Health:
    """200 while every engine is idle or making progress, and 503 if not or while draining."""
    models.check_health()
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(models: Models) -> PlainTextResponse:
    """In Prometheus's text format."""
    return models.metrics.response()


@router.get("/info")
async def info(request: Request, models: Models, model: ModelQuery = None) -> Info:
    """A model, its limits and the default of every option, and what each model can do."""
    return models.info(models.choose(request, model))
