"""What the models of all request bodies share."""

from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from inkstream.errors import RequestError
from inkstream_server.http.errors import LONGEST_QUOTED_NAME

Text = Annotated[str, Tag("<str>")]
Ids = Annotated[list[int], Field(fail_fast=True), Tag("<list>")]


def shape_of(value: object) -> str:
    """The tag that picks one member of a union, so that an error speaks of that member alone."""
    return f"<{type(value).__name__}>"


TextOrIds = Annotated[
    Text | Ids,
    Discriminator(
        shape_of,
        custom_error_type="prompt_type",
        custom_error_message="Input should be text or a list of token ids",
    ),
]


class Body(BaseModel):
    """A request body with strict types, which refuses an unknown field by name."""

    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name in data if isinstance(data, dict) else ():
            if name not in known:
                name = name[:LONGEST_QUOTED_NAME].encode(errors="backslashreplace").decode()
                nearest = get_close_matches(name, known, n=1, cutoff=0)[0]
                raise RequestError(f"unknown field {name!r}: did you mean {nearest!r}?", name)
        return data
