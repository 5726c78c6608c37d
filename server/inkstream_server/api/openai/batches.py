"""A field that holds one text or several, each of which may be token ids instead."""

from typing import Annotated, cast

from pydantic import Discriminator, Field, Tag

from inkstream.language_model import Prompt
from inkstream_server.api.bodies import Ids, Text, TextOrIds, shape_of
from inkstream_server.settings import MAX_EMBEDDED_TEXTS, MAX_SEQUENCES


def _is_batch(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | list)


_BY_SHAPE = Discriminator(
    lambda value: "<batch>" if _is_batch(value) else shape_of(value),
    custom_error_type="prompt_type",
    custom_error_message="Input should be text, a list of token ids, or a list of either",
)
_Batch = Annotated[list[TextOrIds], Field(fail_fast=True), Tag("<batch>")]

Prompts = Annotated[Text | Ids | Annotated[_Batch, Field(max_length=MAX_SEQUENCES)], _BY_SHAPE]
Inputs = Annotated[Text | Ids | Annotated[_Batch, Field(max_length=MAX_EMBEDDED_TEXTS)], _BY_SHAPE]


def as_batch(value: Prompt | list[Prompt]) -> list[Prompt]:
    return cast(list[Prompt], value if _is_batch(value) else [value])
