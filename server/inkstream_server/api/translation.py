"""What the dialects share that spell a conversation otherwise than `Message` and `ChatOptions`."""

from abc import abstractmethod
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    ValidationError,
)

from inkstream.chat.messages import ChatOptions, Messages
from inkstream.errors import RequestError
from inkstream_server.api.bodies import OptionsBody, Text, shape_of
from inkstream_server.http.errors import LONGEST_QUOTED_NAME, UnsupportedFieldError, first_problem

Fields = dict[str, Any]
JsonObject = dict[str, JsonValue]
Item = TypeVar("Item")

TextOr = Annotated[
    Text | Annotated[list[Item], Field(fail_fast=True), Tag("<list>")],
    Discriminator(
        shape_of,
        custom_error_type="content_type",
        custom_error_message="Input should be text or a list",
    ),
]


class Replayed(BaseModel):
    """A piece of a conversation. Clients send back whatever they got, so other keys are dropped."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


def only(param: str, *kinds: str) -> BeforeValidator:
    """Refuse any other `type` by its name. An object that has none is of the first kind."""

    def check(data: object) -> object:
        if not isinstance(data, dict):
            return data
        if (kind := data.get("type") or kinds[0]) in kinds:
            return data | {"type": kind}
        name, supported = str(kind)[:LONGEST_QUOTED_NAME], ", ".join(kinds)
        problem = f"the type {name!a} is not supported in {param}. In its place can be: {supported}"
        raise UnsupportedFieldError(problem, param)

    return BeforeValidator(check)


def function_tool(name: str, description: str | None, parameters: JsonObject | None) -> Fields:
    return {"function": {"name": name, "description": description, "parameters": parameters}}


class Conversation(BaseModel):
    messages: Messages
    options: ChatOptions


class TranslatedBody(OptionsBody):
    """Beside its own API's fields it takes every option of /generate, such as `seed`."""

    model: str | None = None
    """Any name: the one model that is loaded answers."""
    stream: bool = False
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    """Variables that the model's template reads."""

    @abstractmethod
    def chat_messages(self) -> list[Fields]:
        """The fields of each `Message`."""

    @abstractmethod
    def chat_options(self) -> Fields:
        """Fields of `ChatOptions`."""

    @abstractmethod
    def answer_schema(self) -> JsonObject | None: ...

    def conversation(self) -> Conversation:
        options: Fields = self.chat_options() | {"chat_template_kwargs": self.chat_template_kwargs}
        try:
            return Conversation.model_validate(
                {"messages": self.chat_messages(), "options": ChatOptions(**options)}
            )
        except ValidationError as error:
            raise first_problem(error.errors()) from None

    def given(self) -> Fields:
        given = super().given()
        if (schema := self.answer_schema()) is None:
            return given
        if others := given.keys() & {"json_schema", "regex"}:
            raise RequestError(f"a format cannot be used with {min(others)}", min(others))
        return given | {"json_schema": schema}
