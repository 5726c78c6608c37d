"""GET /v1/models: the models that are loaded, with the fields of OpenAI and of Anthropic."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, computed_field

from inkstream_server.serving.catalog import Models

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
async def list_models(models: Models) -> ModelList:
    return ModelList(data=[Model(id=name) for name in models.services])


@router.get("/models/{name:path}")
async def retrieve_model(name: str, models: Models) -> Model:
    return Model(id=models.named(name).name)
