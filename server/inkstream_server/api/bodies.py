"""What the models of all request bodies share, and how they translate to `GenerateOptions`."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from fastapi import Query
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)

from inkstream.errors import RequestError, UnsupportedFieldError
from inkstream.options import UNLIMITED, WHOLE, GenerateOptions
from inkstream_server.http.errors import (
    LONGEST_QUOTED_NAME,
    UnknownFieldError,
    printable,
)

NEAR_MISS = 0.75
"""How alike two names must be, by difflib's ratio, for one to be suggested for the other."""

Fields = dict[str, Any]
JsonObject = dict[str, JsonValue]
NeutralValues = Mapping[str, tuple[object, ...]]
Ceiling = Annotated[
    int,
    Field(ge=-1),
    WHOLE,
    AfterValidator(lambda limit: limit if 0 <= limit < UNLIMITED else UNLIMITED),
]
"""A limit on new tokens, in which -1 means none."""

_WHOLE_NUMBERS = TypeAdapter(Annotated[list[Annotated[int, WHOLE]], Field(fail_fast=True)])


def _read_ids(ids: object, read_integers: Callable[[object], list[int]]) -> list[int]:
    """Only a list with a number such as 4.0 pays for a Python call on each of its items."""
    try:
        return read_integers(ids)
    except ValidationError:
        return _WHOLE_NUMBERS.validate_python(ids, strict=True)


Text = Annotated[str, Tag("<str>")]
Ids = Annotated[list[int], Field(fail_fast=True), WrapValidator(_read_ids), Tag("<list>")]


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
    """Types are strict, a null means the default, and an unknown field is refused by name."""

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    harmless: ClassVar[tuple[str, ...]] = ()
    """Fields of other servers that have no bearing on the answer."""
    unsupported: ClassVar[NeutralValues] = {}
    """Fields that would change the answer, each with the values at which it would not."""

    @model_validator(mode="before")
    @classmethod
    def _keep_what_counts(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        kept = {}
        for name, value in data.items():
            if value is None:
                continue
            if name in known:
                kept[name] = value
            elif name in cls.unsupported:
                if value not in cls.unsupported[name]:
                    raise UnsupportedFieldError(f"{name} is not supported. Leave it out", name)
            elif name not in cls.harmless:
                name = printable(name[:LONGEST_QUOTED_NAME])
                nearest = get_close_matches(name, known, n=1, cutoff=NEAR_MISS)
                advice = f": did you mean {nearest[0]!r}?" if nearest else ". Leave it out"
                raise UnknownFieldError(f"unknown field {name!r}{advice}", name)
        return kept


_CHOICE = "Which of several models. By default, the first that can. An only model takes any name."
ModelQuery = Annotated[str | None, Query(description=_CHOICE)]


class ModelBody(Body):
    model: str | None = Field(default=None, description=_CHOICE)


def option(name: str, description: str | None = None) -> tuple[Any, Any]:
    """The definition of one of `GenerateOptions`, for `create_model`, without its default."""
    field = GenerateOptions.model_fields[name]
    annotation = field.rebuild_annotation()
    return annotation, Field(default=None, description=description or field.description)


if TYPE_CHECKING:
    _OptionFields = ModelBody
else:
    _OptionFields = create_model(
        "OptionFields",
        __base__=ModelBody,
        **{name: option(name) for name in GenerateOptions.model_fields},
    )


class OptionsBody(_OptionFields):
    """A body that has a field for each of `GenerateOptions`."""

    synonyms: ClassVar[Mapping[str, str]] = {}
    """Further fields of the body, each with the option that it is another name for."""

    @model_validator(mode="after")
    def _refuse_disagreement(self) -> Self:
        spelling = self.spelling()
        for name in sorted(self.model_fields_set):
            other = spelling.get(self.synonyms.get(name, name), name)
            if getattr(self, name) != getattr(self, other):
                raise RequestError(f"{other} and {name} disagree. Send one of them", other)
        return self

    def spelling(self) -> dict[str, str]:
        """The client's name for each option that it has set."""
        sent = self.model_fields_set
        own = {name: name for name in sent & GenerateOptions.model_fields.keys()}
        return own | {option: name for name, option in self.synonyms.items() if name in sent}

    def answer_schema(self) -> JsonObject | None:
        """The schema that a dialect's own format field asks for."""
        return None

    def given(self) -> Fields:
        """The options that the client has set, under their names in `GenerateOptions`."""
        spelling = self.spelling()
        given = {option: getattr(self, name) for option, name in spelling.items()}
        if (schema := self.answer_schema()) is None:
            return given
        if other := spelling.get("json_schema") or spelling.get("regex"):
            raise RequestError(f"a response format cannot be used with {other}", other)
        return given | {"json_schema": schema}
