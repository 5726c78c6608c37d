"""POST /v1/embeddings."""

from typing import ClassVar, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Raw
from pydantic import BaseModel

from inkstream.embedding import EmbedOptions
from inkstream.errors import RequestError
from inkstream_server.api.bodies import ModelBody, NeutralValues
from inkstream_server.api.openai.batches import Inputs, as_batch
from inkstream_server.http.wire import JsonResponse, encode
from inkstream_server.serving.catalog import Models
from inkstream_server.serving.workers import off_loop

router = APIRouter()

NUMBER_BYTES = {"float": 48, "base64": 16}
"""What a number takes as a float32, in its vector's JSON, and in the whole body."""
NUMBERS_PER_TOKEN = {"float": 8, "base64": 128}
"""How many numbers take as long to write as one token of an answer."""


class EmbeddingBody(ModelBody, EmbedOptions):
    harmless = ("user", "keep_alive")
    unsupported: ClassVar[NeutralValues] = {"add_special_tokens": (True,)}

    input: Inputs
    """Text, a list of this model's token ids, or a list of either."""
    encoding_format: Literal["float", "base64"] = "float"
    """With base64, a vector is its little-endian float32 numbers, and far quicker to read."""


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EmbeddingUsage


@router.post("/embeddings", response_model=EmbeddingList)
async def embed(body: EmbeddingBody, request: Request, models: Models) -> Response:
    """One vector for each text, in their order."""
    service = models.choose(request, body.model, "embed")
    if body.input == []:
        raise RequestError("input is an empty list. Send at least one text", "input")
    form = body.encoding_format
    result = await service.embed(request, as_batch(body.input), body, NUMBER_BYTES[form])

    def write() -> Response:
        # msgspec writes bytes as base64. Vector by vector, no call holds the GIL for long.
        vectors = (row.tolist() if form == "float" else row.tobytes() for row in result.vectors)
        data = [
            Raw(encode({"object": "embedding", "index": index, "embedding": vector}))
            for index, vector in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.prompt_tokens)
        return JsonResponse({"object": "list", "data": data, "model": service.name, "usage": usage})

    return await off_loop(result.vectors.size // NUMBERS_PER_TOKEN[form], write)
