"""What a caller sends to a chat, in OpenAI's shapes. The library and every route share them."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    TypeAdapter,
    field_validator,
    model_validator,
)

from inkstream.errors import RequestError, UnsupportedFieldError
from inkstream.options import WHOLE

MAX_MESSAGES = 4096
MAX_TOOLS = 128

# Keys that other servers act on. Any other unknown key of a message is a client's bookkeeping.
_UNSUPPORTED_KEYS = ("function_call", "audio", "images", "prefix", "partial")

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=128)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _Shape(BaseModel):
    """Types are strict, a null means the default, and unknown keys are dropped."""

    model_config = ConfigDict(
        strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


def only(param: str, *kinds: str) -> BeforeValidator:
    """Refuse any other `type` by its name. An object that has none is of the first kind."""

    def check(data: object) -> object:
        if not isinstance(data, dict):
            return data
        if (kind := data.get("type") or kinds[0]) in kinds:
            return data | {"type": kind}
        problem = f"the type {str(kind)[:64]!a} is not supported in {param}"
        raise UnsupportedFieldError(f"{problem}. Use one of: {', '.join(kinds)}", param)

    return BeforeValidator(check)


class TextPart(_Shape):
    type: Literal["text"]
    text: str


Content = Annotated[
    Annotated[str, Tag("<str>")]
    | Annotated[
        list[Annotated[TextPart, only("messages", "text")]], Field(fail_fast=True), Tag("<list>")
    ],
    Discriminator(
        lambda value: f"<{type(value).__name__}>",
        custom_error_type="content_type",
        custom_error_message="Input should be text or a list of text parts",
    ),
]


class FunctionCall(_Shape):
    name: str
    arguments: str = "{}"
    """A JSON object, as text. The object itself is accepted too."""

    @field_validator("arguments", mode="before")
    @classmethod
    def _serialize(cls, value: object) -> object:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


class ToolCall(_Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(_Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    """Only the assistant may leave it out."""
    name: str | None = None
    reasoning_content: str | None = None
    """What the assistant thought first. `reasoning` is another name for it."""
    tool_calls: list[ToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str | None = None
    """The call that a tool message answers."""

    @model_validator(mode="before")
    @classmethod
    def _read_other_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in _UNSUPPORTED_KEYS:
            if data.get(key):
                raise UnsupportedFieldError(f"{key} is not supported in a message", key)
        if isinstance(data.get("reasoning"), str) and not data.get("reasoning_content"):
            return data | {"reasoning_content": data["reasoning"]}
        return data

    @model_validator(mode="after")
    def _match_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise RequestError(f"messages has a {self.role} message with no content", "messages")
        if self.role != "assistant" and self.tool_calls:
            raise RequestError(f"messages has a {self.role} message with tool_calls", "messages")
        return self

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
_MESSAGES = TypeAdapter(Messages, config=ConfigDict(title="messages"))


def conversation(messages: str | Sequence[Message | Mapping[str, Any]]) -> list[Message]:
    """Validate what a Python caller passes. A plain string is one user message."""
    if isinstance(messages, str):
        return [Message(role="user", content=messages)]
    return _MESSAGES.validate_python(messages)


class Function(_Shape):
    name: ToolName
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None
    """The JSON schema of the arguments. Left out, the function takes none."""
    strict: bool | None = None
    """The schema is enforced whatever this says."""


class Tool(_Shape):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(_Shape):
    name: ToolName


class NamedTool(_Shape):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<str>")]
    | Annotated[NamedTool, only("tool_choice", "function"), Tag("<dict>")],
    Discriminator(lambda value: "<str>" if isinstance(value, str) else "<dict>"),
]


class ChatOptions(_Shape):
    """What a chat may ask for, beyond `GenerateOptions`. An unknown field is refused."""

    model_config = ConfigDict(extra="forbid")

    tools: list[Annotated[Tool, only("tools", "function")]] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    """The functions that the model may call."""
    tool_choice: ToolChoice = "auto"
    """Whether the model may, must not or must call a tool, or the one that it must call."""
    parallel_tool_calls: bool = True
    """False allows one call at most."""
    reasoning_effort: ReasoningEffort | None = None
    """With "none", a model that can reason does not. Any other value turns reasoning on."""
    reasoning_budget: Annotated[int, Field(ge=0), WHOLE] | None = None
    """After this many tokens the reasoning is closed, and the answer begins."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables that the model's template reads, such as Qwen3's enable_thinking."""
    add_generation_prompt: bool | None = None
    """Open a new assistant turn after the messages. The default, unless one is continued."""
    continue_final_message: bool = False
    """Leave the last message open, and generate the rest of it."""

    @model_validator(mode="after")
    def _match_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise RequestError(f"tools has two functions named {twice[0]!r}", "tools")
        choice = self.tool_choice
        if choice == "required" and not names:
            raise RequestError('tool_choice is "required", but there are no tools', "tool_choice")
        if isinstance(choice, NamedTool) and choice.function.name not in names:
            raise RequestError(
                f"tool_choice names {choice.function.name!r}, which is not in tools", "tool_choice"
            )
        return self
