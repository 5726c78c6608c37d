"""GET /v1/models: the one model that is loaded, with the fields of OpenAI and of Anthropic."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, computed_field

from inkstream_server.http.errors import HttpError
from inkstream_server.serving.service import CurrentService

router = APIRouter()

STARTED = datetime.now(UTC).replace(microsecond=0)


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = int(STARTED.timestamp())
    owned_by: str = "inkstream"
    type: Literal["model"] = "model"
    created_at: datetime = STARTED
    lifecycle: Literal["active"] = "active"

    @computed_field
    def display_name(self) -> str:
        return self.id


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]
    has_more: bool = False


@router.get("/models")
async def list_models(service: CurrentService) -> ModelList:
    return ModelList(data=[Model(id=service.name)])


@router.get("/models/{name:path}")
async def retrieve_model(name: str, service: CurrentService) -> Model:
    if name != service.name:
        problem = f"the only model here is {service.name!r}"
        raise HttpError(404, problem, "model", code="model_not_found")
    return Model(id=name)
