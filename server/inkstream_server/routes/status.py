"""What the server is, and whether it is well."""

from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from inkstream.backends.interface import PAGE_SIZE
from inkstream_server import settings
from inkstream_server.errors import HttpError
from inkstream_server.service import CurrentService

router = APIRouter()

VERSION = version("inkstream")


class Health(BaseModel):
    status: Literal["ok"]


class Limits(BaseModel):
    max_batch: int
    max_queue: int | None
    kv_cache_tokens: int
    max_body_bytes: int
    max_json_depth: int
    max_json_members: int
    max_json_values: int
    max_sequences: int
    max_recomputed_tokens: int
    client_timeout_seconds: float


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
        context_length=model.config.max_positions,
        vocab_size=model.tokenizer.size,
        device=backend.device,
        precision=backend.precision,
        backend=backend.name,
        prefix_cache=service.settings.shares_prefixes,
        limits=Limits(
            max_batch=backend.capacity.max_batch,
            max_queue=model.engine.max_queue,
            kv_cache_tokens=backend.pages * PAGE_SIZE,
            max_body_bytes=settings.MAX_BODY_BYTES,
            max_json_depth=settings.MAX_JSON_DEPTH,
            max_json_members=settings.MAX_JSON_MEMBERS,
            max_json_values=settings.MAX_JSON_VALUES,
            max_sequences=settings.MAX_SEQUENCES,
            max_recomputed_tokens=settings.MAX_RECOMPUTED_TOKENS,
            client_timeout_seconds=settings.CLIENT_TIMEOUT_SECONDS,
        ),
        version=VERSION,
    )
