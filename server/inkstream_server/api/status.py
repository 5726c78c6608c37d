"""What the server is, and whether it is well."""

from typing import Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from inkstream_server.serving.info import Info
from inkstream_server.serving.service import CurrentService

router = APIRouter()


class Health(BaseModel):
    status: Literal["ok"]


@router.get("/health")
async def health(service: CurrentService) -> Health:
    """200 while the engine is idle or making progress, and 503 if not or while draining."""
    service.check_health()
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: CurrentService) -> PlainTextResponse:
    """In Prometheus's text format."""
    return service.metrics.response()


@router.get("/info")
async def info(service: CurrentService) -> Info:
    """The model, the limits, and the default of every option."""
    return service.info()
