"""The body of /v1/responses."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from inkstream.chat.messages import MAX_TOOLS, ReasoningEffort, ToolName, only
from inkstream.errors import RequestError, UnsupportedFieldError
from inkstream.options import MAX_LOGPROBS, WHOLE
from inkstream_server.api.bodies import Body, Ceiling, Fields, JsonObject, NeutralValues
from inkstream_server.api.openai.foreign_fields import HARMLESS
from inkstream_server.api.openai.responses.items import NOT_STORED, InputItem, messages_of
from inkstream_server.api.translation import TextOr, TranslatedBody, function_tool


class ChosenFunction(Body):
    type: Literal["function"]
    name: ToolName


class FunctionTool(ChosenFunction):
    harmless = ("output_schema",)
    unsupported: ClassVar[NeutralValues] = {
        "allowed_callers": (["direct"],),
        **dict.fromkeys(("defer_loading", "async"), (False,)),
    }

    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    """The schema is enforced whatever this says."""


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[ChosenFunction, only("tool_choice", "function")]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<str>")]
    | Annotated[
        ChosenFunction | AllowedTools,
        Field(discriminator="type"),
        only("tool_choice", "function", "allowed_tools"),
        Tag("<dict>"),
    ],
    Discriminator(lambda value: "<str>" if isinstance(value, str) else "<dict>"),
]


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool | None = None
    """The schema is enforced whatever this says."""


class TextOptions(Body):
    harmless = ("verbosity",)  # a hint to OpenAI's own models, which its Agents SDK always gives

    format: Annotated[
        PlainFormat | SchemaFormat,
        Field(discriminator="type"),
        only("text", "text", "json_object", "json_schema"),
    ] = PlainFormat(type="text")


class ReasoningOptions(Body):
    harmless = ("summary", "generate_summary")  # the reasoning itself is returned
    unsupported: ClassVar[NeutralValues] = {
        "context": ("auto",),
        "mode": ("standard",),
        "experimental": ({},),
    }

    effort: ReasoningEffort | None = None


class ResponsesBody(TranslatedBody):
    synonyms: ClassVar[Mapping[str, str]] = {"max_output_tokens": "max_new_tokens"}
    harmless = (
        *HARMLESS,
        *("stream_options", "client_metadata", "storage_routing", "access_programs"),
        *("max_tool_calls", "image"),  # for hosted tools and images, which are refused
    )
    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("prompt", "moderation", "background_options"), ()),
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    input: TextOr[InputItem]
    """One user message, or the whole conversation."""
    instructions: str | None = None
    """A system message that goes before the input."""
    max_output_tokens: Ceiling | None = None
    tools: list[Annotated[FunctionTool, only("tools", "function")]] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default_factory=list, fail_fast=True)
    """Only message.output_text.logprobs adds anything."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE] = 0
    metadata: dict[str, str] = Field(default_factory=dict)
    """Returned with the response."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, data: Any) -> Any:
        for name in ("previous_response_id", "conversation"):
            if isinstance(data, dict) and data.get(name) is not None:
                raise UnsupportedFieldError(f"{name} {NOT_STORED}", name)
        return data

    def chat_messages(self) -> list[Fields]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*system, {"role": "user", "content": self.input}]
        if not (messages := [*system, *messages_of(self.input)]):
            raise RequestError("input has no message", "input")
        return messages

    def chat_options(self) -> Fields:
        tools = self.tools
        choice: object = self.tool_choice
        if isinstance(choice, ChosenFunction):
            choice = {"function": {"name": choice.name}}
        elif isinstance(choice, AllowedTools):
            allowed = {tool.name for tool in choice.tools}
            if unknown := allowed - {tool.name for tool in tools}:
                problem = f"tool_choice names {min(unknown)!r}, which is not in tools"
                raise RequestError(problem, "tool_choice")
            tools, choice = [tool for tool in tools if tool.name in allowed], choice.mode
        return {
            "tools": [function_tool(t.name, t.description, t.parameters) for t in tools],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
        }

    def answer_schema(self) -> JsonObject | None:
        if isinstance(form := self.text.format, SchemaFormat):
            return form.definition
        return {"type": "object"} if form.type == "json_object" else None

    def given(self) -> Fields:
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return super().given() | ({"logprobs": self.top_logprobs} if is_scored else {})

    def params(self) -> dict[str, str]:
        """The field of this body that an error about each option or argument should name."""
        names = {"prompt": "input", "messages": "input", "json_schema": "text"}
        return names | {"max_new_tokens": "max_output_tokens"} | self.spelling()
