"""A model's tokenizer over HTTP."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from inkstream_server.api.bodies import Ids, ModelBody, ModelQuery
from inkstream_server.http.wire import JsonResponse
from inkstream_server.serving.catalog import Models
from inkstream_server.serving.workers import off_loop

router = APIRouter()


class TokenizeBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True
    """Add whatever the model's tokenizer puts around a prompt."""


class DetokenizeBody(ModelBody):
    tokens: Ids


class Tokens(BaseModel):
    tokens: list[int]


class Text(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel):
    eos_token: str | None
    bos_token: str | None
    chat_template: str | None


@router.post("/tokenize", response_model=Tokens)
async def tokenize(body: TokenizeBody, request: Request, models: Models) -> Response:
    """The ids that /generate would make of a text."""
    service = models.choose(request, body.model)
    ids = await service.tokenize(request, body.prompt, body.add_special_tokens)
    return JsonResponse({"tokens": ids})


@router.post("/detokenize", response_model=Text)
async def detokenize(body: DetokenizeBody, request: Request, models: Models) -> Response:
    """The text of some ids, special tokens included."""
    service = models.choose(request, body.model)
    text = await service.detokenize(request, body.tokens)
    return await off_loop(len(text), lambda: JsonResponse({"prompt": text}))


@router.get("/tokenizer_info")
async def tokenizer_info(
    request: Request, models: Models, model: ModelQuery = None
) -> TokenizerInfo:
    tokenizer = models.choose(request, model).tokenizer
    begin = tokenizer.begin_token
    return TokenizerInfo(
        eos_token=next(map(tokenizer.piece, tokenizer.end_tokens), None),
        bos_token=None if begin is None else tokenizer.piece(begin),
        chat_template=tokenizer.chat_template,
    )
