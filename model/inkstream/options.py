"""`GenerateOptions`: the one definition of what a caller may ask for."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from inkstream.errors import RequestError
from inkstream.sampling.draw import MAX_LOGPROBS


def _token_id_from_key(key: object) -> object:
    """The keys of a JSON object are always strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


StopString = Annotated[str, Field(min_length=1, max_length=256)]
StopStrings = Annotated[
    Annotated[list[StopString], Field(max_length=32)] | None,
    BeforeValidator(_as_list, json_schema_input_type=StopString | list[StopString] | None),
]
LogitBias = dict[
    Annotated[int, Field(ge=0), BeforeValidator(_token_id_from_key)],
    Annotated[float, Field(ge=-100, le=100)],
]


class GenerateOptions(BaseModel):
    """How to continue a prompt. Types are strict, and an unknown field is refused."""

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    max_new_tokens: int = Field(default=16, ge=0, lt=2**63)
    """The most tokens to generate."""
    temperature: float = Field(default=1.0, ge=0)
    """Divides the logits. Below 0.001, the likeliest token is always taken."""
    top_k: int = Field(default=0, ge=0, le=1_000_000)
    """Keep the k likeliest tokens, and any that tie with the last of them. 0 keeps all."""
    top_p: float = Field(default=1.0, ge=0, le=1)
    """Keep the fewest likeliest tokens whose probabilities add up to this."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drop tokens that are less likely than this share of the likeliest."""
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    """Above 1, discourages every token that is in the prompt or the output."""
    no_repeat_ngram_size: int = Field(default=0, ge=0, le=64)
    """Never repeat a run of this many tokens, the prompt included. 0 is off."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken from the logit of every token that has been generated."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken from a token's logit once for each time that it has been generated."""
    logit_bias: LogitBias | None = None
    """Token id to a number from -100 to 100 that is added to its logit."""
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    """The same seed gives the same answer. Left out, one is drawn and returned."""
    stop: StopStrings = None
    """Strings that end the generation. They are never part of the text."""
    ignore_eos: bool = False
    """Keep going past the end-of-text token."""
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    """Report each token's log-probability, and this many alternatives."""
    json_schema: dict[str, Any] | None = None
    """Generate JSON that is valid under this schema."""
    regex: str | None = Field(default=None, max_length=8192)
    """Generate text that matches this regular expression from start to end."""
    use_cache: bool = True
    """False recomputes the whole window at each step, and gives the same tokens."""
    overflow: Literal["error", "slide"] = "slide"
    """When prompt and output exceed the context: refuse, or keep the newest tokens that fit."""

    @model_validator(mode="after")
    def _refuse_two_constraints(self) -> Self:
        if self.json_schema is not None and self.regex is not None:
            raise RequestError("json_schema and regex cannot be used together", "regex")
        return self

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def check_fit(self, prompt_tokens: int, context: int) -> None:
        """Refuse a prompt that overflows the context, unless the window may slide."""
        if self.overflow == "slide" or prompt_tokens + self.max_new_tokens <= context:
            return
        remedy = 'or set overflow to "slide" to keep the newest tokens'
        if prompt_tokens > context:
            raise RequestError(
                f"prompt is too long: {prompt_tokens} tokens, and the context holds {context}. "
                f"Shorten it, {remedy}",
                "prompt",
            )
        raise RequestError(
            f"the prompt's {prompt_tokens} tokens plus max_new_tokens {self.max_new_tokens} "
            f"exceed the context of {context}. Lower max_new_tokens, {remedy}",
            "max_new_tokens",
        )
