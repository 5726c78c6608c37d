"""What the bodies of completions and chat share, and how they become `GenerateOptions`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, model_validator

from inkstream.errors import RequestError
from inkstream.options import GenerateOptions
from inkstream_server.api.bodies import Body
from inkstream_server.http.errors import first_problem

MAX_CHOICES = 16

NeutralValues = Mapping[str, tuple[object, ...]]


class OpenAiObject(Body):
    """A null means the default."""

    harmless: ClassVar[tuple[str, ...]] = ()
    """Fields of OpenAI's that have no bearing on the answer."""
    unsupported: ClassVar[NeutralValues] = {}
    """Fields that would change the answer, each with the values at which it would not."""

    @model_validator(mode="before")
    @classmethod
    def _keep_what_counts(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, neutral in cls.unsupported.items():
            if data.get(name) not in (None, *neutral):
                raise RequestError(f"{name} is not supported. Leave it out", name)
        dropped = {*cls.harmless, *cls.unsupported}
        return {
            name: value for name, value in data.items() if value is not None and name not in dropped
        }


class StreamOptions(OpenAiObject):
    harmless = ("include_obfuscation",)

    include_usage: bool = False
    """End the stream with a chunk that counts its tokens."""


class NamedSchema(OpenAiObject):
    harmless = ("name", "description", "strict")  # a schema is always enforced

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(OpenAiObject):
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

    @property
    def constraint(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class GenerationBody(OpenAiObject, GenerateOptions, frozen=True):
    harmless: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "store",
        "safety_identifier",
        "service_tier",
        "prediction",
        "parallel_tool_calls",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )
    unsupported: ClassVar[NeutralValues] = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "suffix": ("",),
        "audio": (),
        "modalities": (["text"],),
        "moderation": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    limit_names: ClassVar[tuple[str, ...]] = ("max_tokens", "max_new_tokens")
    prompt_name: ClassVar[str] = "prompt"

    model: str | None = None
    """Any name: the one model that is loaded answers."""
    max_tokens: int | None = None
    """OpenAI's name for max_new_tokens."""
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    """How many answers to sample for each prompt."""
    best_of: int | None = Field(default=None, ge=1)
    """At most n."""
    response_format: ResponseFormat = ResponseFormat(type="text")
    """Generate any JSON object, or JSON that is valid under a schema."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    overflow: Literal["error", "slide", "stop"] = "error"
    """When prompt and output exceed the context: refuse, or keep the newest tokens that fit."""

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.best_of and self.best_of > self.n:
            raise RequestError("best_of above n is not supported. Leave it out", "best_of")
        if len(set(self.limits.values())) > 1:
            names = list(self.limits)
            raise RequestError(f"{' and '.join(names)} disagree. Send one of them", names[0])
        if self.constrained and self.response_format.type != "text":
            raise RequestError(
                "response_format cannot be used with json_schema or regex", "response_format"
            )
        return self

    @property
    def limits(self) -> dict[str, int]:
        """The most tokens to generate, under each name that the client gave it."""
        given = self.model_fields_set
        return {name: getattr(self, name) for name in self.limit_names if name in given}

    def options(self, **changes: object) -> GenerateOptions:
        fields = {name: getattr(self, name) for name in GenerateOptions.model_fields}
        fields["max_new_tokens"] = next(iter(self.limits.values()), self.max_new_tokens)
        if not self.constrained:
            fields["json_schema"] = self.response_format.constraint
        try:
            return GenerateOptions.model_validate(fields | changes)
        except ValidationError as error:
            raise first_problem(error.errors()) from None

    def as_spelt(self, error: RequestError) -> RequestError:
        """The same refusal, with fields named as by the client and not by `GenerateOptions`."""
        names = {"max_new_tokens": next(iter(self.limits), "max_tokens")}
        if self.response_format.type != "text":
            names["json_schema"] = "response_format"
        message = str(error)
        for ours, theirs in names.items():
            message = message.replace(ours, theirs)
        names["prompt"] = self.prompt_name  # not in the words: LangChain looks for those
        return RequestError(message, error.param and names.get(error.param, error.param))

    @contextmanager
    def errors_as_spelt(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise self.as_spelt(error) from None
