"""`GenerateOptions`: the one definition of what a caller may ask for."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from inkstream.errors import RequestError

MAX_LOGPROBS = 20
UNLIMITED = 2**63 - 1
"""A `max_new_tokens` that no answer reaches."""

Overflow = Literal["error", "slide", "stop"]


def _token_id_from_key(key: object) -> object:
    """The keys of a JSON object are always strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def _as_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


def _whole(number: object) -> object:
    """Some clients have only one kind of number, and write 4 as 4.0."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


WHOLE = BeforeValidator(_whole)
StopString = Annotated[str, Field(max_length=256)]
StopStrings = Annotated[
    Annotated[list[StopString], Field(max_length=32)] | None,
    BeforeValidator(_as_list, json_schema_input_type=StopString | list[StopString] | None),
]
TokenId = Annotated[int, Field(ge=0), WHOLE]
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

    max_new_tokens: Annotated[int, Field(ge=0, le=UNLIMITED), WHOLE] = 16
    """The most tokens to generate."""
    min_new_tokens: Annotated[int, Field(ge=0, le=UNLIMITED), WHOLE] = 0
    """No end token or stop string ends the answer within this many tokens."""
    temperature: float = Field(default=1.0, ge=0)
    """Divides the logits. Below 0.001, the likeliest token is always taken."""
    top_k: Annotated[int, Field(ge=-1, le=1_000_000), WHOLE] = 0
    """Keep the k likeliest tokens, and any that tie with the last of them. 0 or -1 keeps all."""
    top_p: float = Field(default=1.0, ge=0, le=1)
    """Keep the fewest likeliest tokens whose probabilities add up to this."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drop tokens that are less likely than this share of the likeliest."""
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    """Above 1, discourages every token that is in the prompt or the output."""
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=64), WHOLE] = 0
    """Never repeat a run of this many tokens, the prompt included. 0 is off."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken from the logit of every token that has been generated."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken from a token's logit once for each time that it has been generated."""
    logit_bias: LogitBias | None = None
    """Token id to a number from -100 to 100 that is added to its logit."""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE] | None = None
    """The same seed gives the same answer. Left out, or -1, one is drawn and returned."""
    stop: StopStrings = None
    """Strings that end the generation. They are never part of the text."""
    stop_token_ids: Annotated[list[TokenId], Field(max_length=256)] | None = None
    """Tokens that end the generation. Their text is left out."""
    skip_special_tokens: bool = True
    """False writes special tokens into the text, except one that ends it."""
    ignore_eos: bool = False
    """Keep going past the end-of-text token."""
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE] | None = None
    """Report each token's log-probability, and this many alternatives."""
    json_schema: dict[str, Any] | None = None
    """Generate JSON that is valid under this schema."""
    regex: str | None = Field(default=None, max_length=8192)
    """Generate text that matches this regular expression from start to end."""
    use_cache: bool = True
    """False recomputes the whole window at each step, and gives the same tokens."""
    overflow: Overflow = "slide"
    """Past the context: refuse, keep the newest tokens that fit, or stop where it ends."""

    @field_validator("seed")
    @classmethod
    def _draw_for_minus_one(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @field_validator("top_k")
    @classmethod
    def _keep_all_for_minus_one(cls, top_k: int) -> int:
        return max(0, top_k)

    @field_validator("stop")
    @classmethod
    def _drop_empty_stops(cls, stop: list[str] | None) -> list[str] | None:
        return [text for text in stop or () if text] or None

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise RequestError(
                f"the answer cannot have at least {self.min_new_tokens} tokens and at most "
                f"{self.max_new_tokens}",
                "min_new_tokens",
            )
        if self.json_schema is not None and self.regex is not None:
            raise RequestError("json_schema and regex cannot be used together", "regex")
        return self

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None
