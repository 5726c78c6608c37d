"""The body of /v1/messages, which /v1/messages/count_tokens takes too."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from inkstream.chat.messages import MAX_MESSAGES, MAX_TOOLS, ReasoningEffort, ToolName, only
from inkstream.errors import RequestError, UnsupportedFieldError
from inkstream.options import StopStrings
from inkstream_server.api.anthropic.turns import TextBlock, Turn, messages_of
from inkstream_server.api.bodies import Body, Ceiling, Fields, JsonObject, NeutralValues
from inkstream_server.api.translation import TextOr, TranslatedBody, function_tool

_KEEP_ALL_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}


class CustomTool(Body):
    harmless = ("cache_control", "strict")  # a schema is always enforced
    unsupported: ClassVar[NeutralValues] = {
        "allowed_callers": (["direct"],),
        "defer_loading": (False,),
        "input_examples": ([],),
    }

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    eager_input_streaming: bool = False
    """Stream the arguments as they are written, instead of once the call is whole."""


class ToolUse(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            problem = 'tool_choice needs a name if its type is "tool", and only then'
            raise RequestError(problem, "tool_choice")
        return self


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    """After this many tokens the thinking is closed, and the answer begins."""
    display: Literal["summarized", "omitted"] = "summarized"
    """Whether the answer has the thinking, which is never shortened."""


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    unsupported: ClassVar[NeutralValues] = {"task_budget": ()}

    effort: ReasoningEffort | None = None
    """For the model's template, while thinking is on."""
    format: OutputFormat | None = None


class MessagesBody(TranslatedBody):
    synonyms: ClassVar[Mapping[str, str]] = {
        "max_tokens": "max_new_tokens",
        "stop_sequences": "stop",
    }
    harmless = (
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("billing_policy", "server_timeout_minutes", "user_profile_id", "workspace_id"),
    )
    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("container", "compaction", "resumption", "thread"), ()),
        **dict.fromkeys(("mcp_servers", "fallbacks"), ([],)),
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_ALL_THINKING]}),
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    """If the last is the assistant's, the answer is the rest of it."""
    system: TextOr[Annotated[TextBlock, only("system", "text")]] = ""
    max_tokens: Ceiling | None = None
    stop_sequences: StopStrings = None
    tools: list[Annotated[CustomTool, only("tools", "custom")]] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolUse = ToolUse(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """What some clients send for output_config.format."""

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if "logprobs" in self.model_fields_set:
            raise UnsupportedFieldError("logprobs is not supported. Leave it out", "logprobs")
        if self.output_format and self.output_config.format:
            problem = "output_format cannot be used with output_config.format"
            raise RequestError(problem, "output_format")
        return self

    def chat_messages(self) -> list[Fields]:
        system = self.system
        text = system if isinstance(system, str) else "\n\n".join(block.text for block in system)
        return [{"role": "system", "content": text}] * bool(text) + messages_of(self.messages)

    def chat_options(self) -> Fields:
        use, effort = self.tool_choice, self.output_config.effort
        efforts = {"enabled": effort or "medium", "adaptive": effort, "disabled": "none"}
        choices = {"any": "required", "tool": {"function": {"name": use.name}}}
        return {
            "tools": [function_tool(t.name, t.description, t.input_schema) for t in self.tools],
            "tool_choice": choices.get(use.type, use.type),
            "parallel_tool_calls": not use.disable_parallel_tool_use,
            "reasoning_effort": efforts[self.thinking.type],
            "reasoning_budget": self.thinking.budget_tokens,
            "continue_final_message": self.messages[-1].role == "assistant",
        }

    def answer_schema(self) -> JsonObject | None:
        form = self.output_config.format or self.output_format
        return form.definition if form else None

    def params(self) -> dict[str, str]:
        """The field of this body that an error about each option or argument should name."""
        names = dict.fromkeys(("prompt", "continue_final_message"), "messages")
        names |= {"max_new_tokens": "max_tokens", "json_schema": "output_config"}
        return names | self.spelling()
