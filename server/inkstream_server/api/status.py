"""What the server is, and whether it is well."""

from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from inkstream.backends.interface import PAGE_SIZE
from inkstream.lengths import MAX_RECOMPUTED_TOKENS
from inkstream_server.http.errors import HttpError
from inkstream_server.serving.service import CurrentService
from inkstream_server.settings import MAX_BODY_BYTES

router = APIRouter()

VERSION = version("inkstream")


class Health(BaseModel):
    status: Literal["ok"]


class Limits(BaseModel):
    max_batch: int
    max_queue: int | None
    kv_cache_tokens: int
    max_body_bytes: int
    max_recomputed_tokens: int


class Info(BaseModel):
    model: str
    context_length: int
    vocab_size: int
    device: str
    precision: int
    backend: str
    prefix_cache: bool
    limits: Limits
    version: str


@router.get("/health")
async def health(service: CurrentService) -> Health:
    """200 while the engine is idle or making progress, and 503 if not or while draining."""
    service.check_open()
    if not service.model.engine.healthy:
        raise HttpError(503, "the engine has stopped or is stuck")
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: CurrentService) -> PlainTextResponse:
    """In Prometheus's text format."""
    return service.metrics.response()


@router.get("/info")
async def info(service: CurrentService) -> Info:
    model, backend = service.model, service.model.engine.backend
    return Info(
        model=model.name,
        context_length=model.context,
        vocab_size=model.tokenizer.size,
        device=backend.device,
        precision=backend.precision,
        backend=backend.name,
        prefix_cache=service.settings.shares_prefixes,
        limits=Limits(
            max_batch=backend.capacity.max_batch,
            max_queue=model.engine.max_queue,
            kv_cache_tokens=backend.pages * PAGE_SIZE,
            max_body_bytes=MAX_BODY_BYTES,
            max_recomputed_tokens=MAX_RECOMPUTED_TOKENS,
        ),
        version=VERSION,
    )
