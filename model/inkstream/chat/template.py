"""A model's chat template. It is not trusted, so it runs in jinja's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2.meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inkstream.errors import RequestError

Json = dict[str, Any]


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
    """`named_tokens` are texts such as `bos_token`."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults: Json = {"tools": None, "documents": None, **named_tokens}
        try:
            tree = _SANDBOX.parse(source)
            self.variables = jinja2.meta.find_undeclared_variables(tree)
            """The names that the template reads."""
            self._template = _SANDBOX.from_string(tree)
        except jinja2.TemplateError as error:
            raise RequestError(f"the chat template is broken: {error}", "messages") from None

    def render(self, messages: list[Json], variables: Json) -> str:
        tools = {"xml_tools": variables.get("tools")}  # SmolLM3's name for them
        try:
            return self._template.render(self._defaults | tools | variables, messages=messages)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"the model's chat template refuses these messages: {error}", "messages"
            ) from None
