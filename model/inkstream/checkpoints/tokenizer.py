"""Reading a model's tokenizer, with its end tokens and chat templates."""

import sys
from pathlib import Path

from inkstream.checkpoints.files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    SENTENCE_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOOL_TEMPLATE,
    Settings,
    read_text,
    reading,
)
from inkstream.checkpoints.repository import Repository
from inkstream.checkpoints.source import Source, locate_model
from inkstream.checkpoints.special_tokens import add_special_tokens, wrap_in_named_tokens
from inkstream.checkpoints.vocabulary import has_vocabulary, lower_case_first, read_vocabulary
from inkstream.errors import CheckpointError
from inkstream.text.tokenizer import Tokenizer

_USUAL_CLASS = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
"""By `model_type`, for a model that names no `tokenizer_class`."""
_MISNAMED_CLASS = ("phi3", "mistral", "mistral3", "ministral", "ministral3")
"""These name Llama's class, whose rule for spaces is not theirs: tokenizer.json is right."""


def read_tokenizer(name: str | Path) -> Tokenizer:
    """The tokenizer of a model of any architecture. No weights are fetched or read."""
    source = locate_model(name)
    rows = None if source.adapter else _config_of(source).get("vocab_size")
    return tokenizer_in(source, rows or sys.maxsize)


def tokenizer_in(source: Source, rows: int) -> Tokenizer:
    """`rows` is the size of the model's embedding."""
    config = _config_of(source)
    described = source.having(TOKENIZER_CONFIG)
    settings = described.settings(TOKENIZER_CONFIG)
    stated = settings.get("tokenizer_class") or config.get("tokenizer_class")
    kind = str(stated or _USUAL_CLASS.get(config.get("model_type", ""))).removesuffix("Fast")
    if kind == "LlamaTokenizer" and config.get("model_type") in _MISNAMED_CLASS:
        kind = "PreTrainedTokenizer"

    holder = next(filter(has_vocabulary, source.repositories), source.base)
    raw = read_vocabulary(holder, kind, settings)
    if source.having(SENTENCE_CONFIG).settings(SENTENCE_CONFIG).get("do_lower_case"):
        lower_case_first(raw)
    named = add_special_tokens(raw, described, kind, settings)
    if not holder.has(TOKENIZER):
        wrap_in_named_tokens(raw, named, settings)

    generation = source.having(GENERATION_CONFIG).settings(GENERATION_CONFIG)
    begin = _token_ids(config, "bos_token_id") or _token_ids(generation, "bos_token_id")
    ends = _token_ids(generation, "eos_token_id") + _token_ids(config, "eos_token_id")
    # A fine-tune often names its new end token only here, and leaves the configs as they were.
    if "eos_token" in named and (end := raw.token_to_id(named["eos_token"])) is not None:
        ends.append(end)
    templates = next(filter(None, map(_chat_templates, source.repositories)), {})
    return Tokenizer(
        raw,
        rows,
        begin_token=next(iter(begin), None),
        end_tokens=dict.fromkeys(ends),
        chat_template=templates.get("default"),
        named_tokens=named,
        tool_template=templates.get("tool_use"),
    )


def _config_of(source: Source) -> Settings:
    """A multimodal model may give its tokens only in the part for its text model."""
    config = source.base.config()
    with reading(source.base.path(CONFIG)):
        text: Settings = config.get("text_config") or {}
        return text | {key: value for key, value in config.items() if value is not None}


def _token_ids(settings: Settings, key: str) -> list[int]:
    """The value may be a number, a list or null."""
    value = settings.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise CheckpointError(f"{key} must be a token id or a list of them. Correct the config")
    return ids


def _chat_templates(repository: Repository) -> dict[str, str]:
    """By name. Templates in files of their own replace all those in tokenizer_config.json."""
    files = {"default": CHAT_TEMPLATE, "tool_use": TOOL_TEMPLATE}
    if present := {name: file for name, file in files.items() if repository.has(file)}:
        return {name: read_text(repository.path(file)) for name, file in present.items()}
    if not (stated := repository.settings(TOKENIZER_CONFIG).get("chat_template")):
        return {}
    with reading(repository.path(TOKENIZER_CONFIG)):
        if isinstance(stated, list):
            stated = {each["name"]: each["template"] for each in stated}
        templates = stated if isinstance(stated, dict) else {"default": stated}
        if not all(isinstance(template, str) for template in templates.values()):
            raise TypeError("chat_template is not text")
        return templates
