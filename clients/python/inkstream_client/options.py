"""What a caller may ask for. The server alone validates it, and supplies the defaults."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Prompt = str | list[int]
Texts = str | Sequence[Prompt]
"""A plain string is one text."""
Messages = str | Sequence[Mapping[str, Any]]
"""In OpenAI's shape. A plain string is one message from the user."""
Tools = Sequence[Mapping[str, Any]] | None


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`."""

    model: str | None
    """Which of the server's models answers. By default the client's, or the first that can."""
    max_new_tokens: int
    """How long the answer may get. 16 by default."""
    min_new_tokens: int
    """No end token or stop string ends the answer within this many tokens."""
    temperature: float
    """Higher is more adventurous, and 0 always takes the likeliest token. 1 by default."""
    top_k: int
    """Draw from only this many of the likeliest tokens. 0 is off."""
    top_p: float
    """Draw from only the likeliest tokens that together have this probability. 1 is off."""
    min_p: float
    """Draw from only tokens with at least this share of the best one's probability. 0 is off."""
    repetition_penalty: float
    """Above 1, makes tokens that the prompt or the answer already has less likely."""
    no_repeat_ngram_size: int
    """Forbid any run of this many tokens from occurring twice. 0 is off."""
    presence_penalty: float
    """From -2 to 2: lowers the logit of each token that the answer already has."""
    frequency_penalty: float
    """From -2 to 2: the same, but for every occurrence."""
    logit_bias: dict[int, float] | None
    """What to add to the logits of some token ids, from -100 to 100."""
    seed: int | None
    """Pass an earlier result's seed to get that result again."""
    stop: str | list[str] | None
    """End just before any of these strings."""
    stop_token_ids: list[int] | None
    """End at any of these tokens, whose text is left out."""
    skip_special_tokens: bool
    """False writes special tokens into the text."""
    ignore_eos: bool
    """Do not end at the end-of-text token."""
    logprobs: int | None
    """Give each token its log-probability and this many alternatives, up to 20."""
    json_schema: dict[str, Any] | None
    """Write only JSON that fits this schema."""
    regex: str | None
    """Write only text that matches this regular expression."""
    use_cache: bool
    """False does without the KV cache: the same answer, far more slowly."""
    overflow: Literal["error", "slide", "stop"]
    """When the context is too short: refuse, drop the oldest tokens, or stop where it ends."""


class ChatOptions(GenerateOptions, total=False):
    """The keyword arguments of `chat` and `stream_chat`. By default, a turn has no limit."""

    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any]
    """Whether the model may, must not or must call a tool, or the one that it must call."""
    parallel_tool_calls: bool
    """False allows one call at most."""
    reasoning_effort: str | None
    """With "none", a model that can reason does not."""
    reasoning_budget: int | None
    """After this many tokens the reasoning is closed, and the answer begins."""
    chat_template_kwargs: Mapping[str, Any]
    """Variables that the model's template reads."""
    add_generation_prompt: bool | None
    """Open a new assistant turn after the messages. The default, unless one is continued."""
    continue_final_message: bool
    """Leave the last message open, and generate the rest of it."""


class EmbedOptions(TypedDict, total=False):
    """The keyword arguments of `embed`."""

    model: str | None
    """Which of the server's models answers. By default the client's, or the first that can."""
    truncate: bool
    """Cut a text that is too long, in place of refusing it."""
    dimensions: int | None
    """Keep only this many of each vector's numbers. It suits models that were trained for it."""
    prompt_name: str | None
    """Which of the model's own prompts goes before each text, such as "query"."""
