"""A conversation as token ids, through the model's own chat template.

The template comes with the model and is not trusted, so it runs in jinja's sandbox. The messages
are not trusted either: only the template can write a special token, so no message forges a turn.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import NoReturn

import jinja2.meta
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inkstream.errors import RequestError
from inkstream.text.tokenizer import Tokenizer

Message = Mapping[str, str]

_PRIVATE_USE = range(0x100000, 0x10FFFE)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja's own filter, this does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        if (source := source or tokenizer.chat_template) is None:
            raise RequestError(
                "this model has no chat template. Send it a prompt at /v1/completions", "messages"
            )
        try:
            tree = _SANDBOX.parse(source)
            self.variables = jinja2.meta.find_undeclared_variables(tree)
            """The names that the template reads."""
            self._template = _SANDBOX.from_string(tree)
        except jinja2.TemplateError as error:
            raise RequestError(
                f"the model's chat template is broken: {error}", "messages"
            ) from None
        self._tokenizer = tokenizer
        self._aliases = _Aliases(tokenizer.raw)
        first = tokenizer.encode("a", add_special_tokens=False)[:1]
        self.adds_space = any(tokenizer.piece(token).startswith(" ") for token in first)
        """Whether the tokenizer puts a space before any text, and so before an answer."""

    def encode(self, messages: Sequence[Message], switches: Mapping[str, bool] = {}) -> list[int]:
        """The prompt for the assistant's next turn. `switches` are the template's own variables."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        said = " ".join(text for message in messages for text in message.values())
        if self._tokenizer.special_tokens.isdisjoint(encode(said)):
            return encode(self._render(messages, switches))
        swap = self._aliases.swap
        hidden = [{key: swap(text) for key, text in message.items()} for message in messages]
        return self._aliases.encode(swap(self._render(hidden, switches)))

    def _render(self, messages: Sequence[Message], switches: Mapping[str, bool]) -> str:
        try:
            return self._template.render(
                {**switches, **self._tokenizer.named_tokens},
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = self._aliases.redact(str(error))
            raise RequestError(
                f"the model's chat template refuses these messages: {reason}", "messages"
            ) from None


class _Aliases:
    """A secret second spelling of each special token, and a tokenizer that knows only that one.

    Swap the two spellings in the messages, render, and swap again: the template's special tokens
    are now aliases, and those of the messages are plain text as they were written.
    """

    def __init__(self, raw: tokenizers.Tokenizer) -> None:
        self._secret = "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in range(4))
        self._plain = tokenizers.Tokenizer(raw.model)  # shares the vocabulary
        self._plain.normalizer, self._plain.pre_tokenizer = raw.normalizer, raw.pre_tokenizer
        self._other_spelling: dict[str, str] = {}
        renamed = {}
        for rank, (token, added) in enumerate(raw.get_added_tokens_decoder().items()):
            if added.special:
                alias = self._secret + chr(_PRIVATE_USE[rank])
                self._other_spelling |= {added.content: alias, alias: added.content}
                added = tokenizers.AddedToken(
                    alias, lstrip=added.lstrip, rstrip=added.rstrip, normalized=False
                )
            renamed[token] = added
        self._plain.add_tokens(list(renamed.values()))
        self._real_ids = {
            self._plain.token_to_id(added.content): token for token, added in renamed.items()
        }
        # A regular expression would try every spelling at every place, and hold the GIL.
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._finder.add_special_tokens(list(self._other_spelling))

    def swap(self, text: str) -> str:
        (found,) = self._finder.encode_batch([text])
        pieces = (text[start:stop] for start, stop in found.offsets)
        return "".join(self._other_spelling.get(piece, piece) for piece in pieces)

    def redact(self, text: str) -> str:
        """Keep the secret out of a text that a client will see."""
        return re.sub(f"[{self._secret}]", "", text)

    def encode(self, text: str) -> list[int]:
        (encoding,) = self._plain.encode_batch_fast([text])
        return [self._real_ids.get(token, token) for token in encoding.ids]
