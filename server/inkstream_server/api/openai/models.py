"""GET /v1/models: the one model that is loaded."""

import time
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from inkstream_server.http.errors import HttpError
from inkstream_server.serving.service import CurrentService

router = APIRouter()

STARTED = int(time.time())


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = STARTED
    owned_by: str = "inkstream"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/models")
async def list_models(service: CurrentService) -> ModelList:
    return ModelList(data=[Model(id=service.name)])


@router.get("/models/{name:path}")
async def retrieve_model(name: str, service: CurrentService) -> Model:
    if name != service.name:
        problem = f"the only model here is {service.name!r}"
        raise HttpError(404, problem, "model", code="model_not_found")
    return Model(id=name)
