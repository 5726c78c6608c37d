"""What the bodies of completions and chat share."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, create_model, model_validator

from inkstream.errors import RequestError, UnsupportedFieldError
from inkstream.options import WHOLE
from inkstream_server.api.bodies import (
    Body,
    Ceiling,
    JsonObject,
    NeutralValues,
    OptionsBody,
    option,
)
from inkstream_server.api.openai.foreign_fields import HARMLESS, SYNONYMS, UNSUPPORTED, idle_fields

MAX_CHOICES = 16


class StreamOptions(Body):
    harmless = ("include_obfuscation",)
    unsupported: ClassVar[NeutralValues] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False
    """End the stream with a chunk that counts its tokens."""


class NamedSchema(Body):
    harmless = ("name", "description", "strict")  # a schema is always enforced

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                'response_format needs json_schema if its type is "json_schema", and only then',
                "response_format",
            )
        return self


def _field_for(name: str) -> tuple[Any, Any]:
    meant = SYNONYMS.get(name, name)
    annotation, field = option(meant, f"Another name for {meant}." if name != meant else None)
    return Ceiling if meant == "max_new_tokens" else annotation, field


if TYPE_CHECKING:
    _SynonymFields = OptionsBody
else:
    _SynonymFields = create_model(
        "SynonymFields",
        __base__=OptionsBody,
        **{name: _field_for(name) for name in ("max_new_tokens", *SYNONYMS)},
    )


class GenerationBody(_SynonymFields):
    synonyms = SYNONYMS
    harmless = HARMLESS
    unsupported = UNSUPPORTED

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), WHOLE] = 1
    """How many answers to sample for each prompt."""
    best_of: Annotated[int, Field(ge=1), WHOLE] = 1
    """At most n."""
    response_format: ResponseFormat = ResponseFormat(type="text")
    """Generate any JSON object, or JSON that is valid under a schema."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        idle = idle_fields(data)
        return {name: value for name, value in data.items() if name not in idle}

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.best_of > self.n:
            raise UnsupportedFieldError("best_of above n is not supported. Leave it out", "best_of")
        return self

    def answer_schema(self) -> JsonObject | None:
        if named := self.response_format.json_schema:
            return named.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None

    def params(self) -> dict[str, str]:
        """The field of this body that an error about each option should name."""
        return {"max_new_tokens": "max_tokens", "json_schema": "response_format"} | self.spelling()
