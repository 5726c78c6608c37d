"""What Responses and Messages share: both translate a body to `Message`s and `ChatOptions`."""

from abc import abstractmethod
from typing import Annotated, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
)

from inkstream.chat.messages import ChatOptions, Message, Messages
from inkstream_server.api.bodies import Fields, JsonObject, OptionsBody, Text, shape_of
from inkstream_server.http.errors import first_problem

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


def function_tool(name: str, description: str | None, parameters: JsonObject | None) -> Fields:
    return {"function": {"name": name, "description": description, "parameters": parameters}}


class _Conversation(BaseModel):
    messages: Messages
    options: ChatOptions


class TranslatedBody(OptionsBody):
    """Beside its own API's fields it takes every option of /generate, such as `seed`."""

    stream: bool = False
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    """Variables that the model's template reads."""

    @abstractmethod
    def chat_messages(self) -> list[Fields]:
        """The fields of each `Message`."""

    @abstractmethod
    def chat_options(self) -> Fields:
        """Fields of `ChatOptions`."""

    def conversation(self) -> tuple[list[Message], ChatOptions]:
        options: Fields = self.chat_options() | {"chat_template_kwargs": self.chat_template_kwargs}
        try:
            checked = _Conversation.model_validate(
                {"messages": self.chat_messages(), "options": ChatOptions(**options)}
            )
        except ValidationError as error:
            raise first_problem(error.errors()) from None
        return checked.messages, checked.options
