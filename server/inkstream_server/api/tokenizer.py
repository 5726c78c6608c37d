"""The model's tokenizer over HTTP."""

from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from inkstream_server.api.bodies import Body
from inkstream_server.serving.service import CurrentService

router = APIRouter()


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True
    """Add whatever the model's tokenizer puts around a prompt."""


class DetokenizeBody(Body):
    tokens: Annotated[list[int], Field(fail_fast=True)]


class Tokens(BaseModel):
    tokens: list[int]


class Text(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel):
    eos_token: str | None
    bos_token: str | None
    chat_template: str | None


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, request: Request, service: CurrentService) -> Tokens:
    """The ids that /generate would make of a text."""
    encode = service.model.tokenizer.encode
    return await service.prepare(
        request,
        len(body.prompt),
        lambda: Tokens(tokens=encode(body.prompt, body.add_special_tokens)),
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, request: Request, service: CurrentService) -> Text:
    """The text of some ids, special tokens included."""
    decode = service.model.tokenizer.decode
    return await service.prepare(
        request, len(body.tokens), lambda: Text(prompt=decode(body.tokens))
    )


@router.get("/tokenizer_info")
async def tokenizer_info(service: CurrentService) -> TokenizerInfo:
    tokenizer = service.model.tokenizer
    begin = tokenizer.begin_token
    return TokenizerInfo(
        eos_token=next(map(tokenizer.piece, tokenizer.end_tokens), None),
        bos_token=None if begin is None else tokenizer.piece(begin),
        chat_template=tokenizer.chat_template,
    )
