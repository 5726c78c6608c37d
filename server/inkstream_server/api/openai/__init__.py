"""OpenAI's API under /v1, as a translation onto the same call that /generate makes."""

from fastapi import APIRouter

from inkstream_server.api.openai import chat, completions, embeddings, models, responses
from inkstream_server.http.errors import Dialect

DIALECT = Dialect("/v1/", invalid_status=400)

router = APIRouter(prefix="/v1")
for routes in (completions, chat, responses, embeddings, models):
    router.include_router(routes.router)
