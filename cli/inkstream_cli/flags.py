"""Flags that are derived from the fields of a pydantic model.

A command's parameter of type `Annotated[Given, Flags(Model)]` stands for one flag for each field,
and receives the fields that the user has set. The model checks their values.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from inspect import Parameter, Signature, signature
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import typer
from pydantic import BaseModel

from inkstream.errors import RequestError
from inkstream.options import UNLIMITED, GenerateOptions
from inkstream.settings import LoadSettings
from inkstream_cli.complaints import exiting_on_mistakes

Given = dict[str, Any]

MODEL_HELP = "A Hugging Face name, name@revision, or a folder."
ModelFlag = Annotated[str, typer.Option(envvar="INKSTREAM_MODEL", help=MODEL_HELP)]
ModelArgument = Annotated[str, typer.Argument(envvar="INKSTREAM_MODEL", help=MODEL_HELP)]


def _parse_biases(pairs: list[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)}
    except ValueError:
        raise RequestError("write `logit_bias` as 50256=-100") from None


def _parse_schema(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"`json_schema` is not valid JSON: {error}") from None


class _Form(NamedTuple):
    """Where a flag differs from its field."""

    flag: str | None = None
    kind: Any = None
    metavar: str | None = None
    parse: Callable[[Any], Any] = lambda value: value
    environment: bool = True


_FORMS = {
    "logit_bias": _Form(kind=list[str], metavar="ID=BIAS", parse=_parse_biases),
    "json_schema": _Form(kind=str, metavar="JSON", parse=_parse_schema),
    "stop": _Form(metavar="TEXT"),
    "stop_token_ids": _Form(metavar="ID"),
    "chat_template": _Form(metavar="FILE"),
    "defaults": _Form("--default", list[str], "OPTION=VALUE"),
    "cors_origins": _Form("--cors-origin", metavar="ORIGIN"),
    "api_keys": _Form("--api-key", metavar="KEY", environment=False),  # the server parses that
}


def _form(name: str) -> _Form:
    return _FORMS.get(name, _Form())


def _flag(name: str) -> str:
    return _form(name).flag or f"--{name.replace('_', '-')}"


def _plain_type(annotation: Any) -> Any:
    """A field's type as typer knows it: without constraints or None, and any sequence a list."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return _plain_type(get_args(annotation)[0])
    if origin in (list, tuple):
        return list[_plain_type(get_args(annotation)[0])]  # type: ignore[misc]
    return annotation


@dataclass(frozen=True, eq=False)
class Flags:
    model: type[BaseModel]
    only: Collection[str] | None = None
    without: Collection[str] = ()
    environment: bool = False
    """Whether `--max-queue` can also be given as INKSTREAM_MAX_QUEUE."""
    shown_defaults: Mapping[str, object] = field(default_factory=dict)
    """For the help, where the command's default is not the model's."""

    @property
    def names(self) -> list[str]:
        return [name for name in self.only or self.model.model_fields if name not in self.without]

    def parameter(self, name: str) -> Parameter:
        details, form, flag = self.model.model_fields[name], _form(name), _flag(name)
        kind = form.kind or _plain_type(details.annotation)
        default = self.shown_defaults.get(name, details.default)
        description = details.description or ""
        if get_origin(kind) is list:
            description += " May be repeated."
        elif default is not None:
            description += f"  [default: {default}]"
        variable = f"INKSTREAM_{flag[2:].upper().replace('-', '_')}"
        option = typer.Option(
            f"{flag}/--no-{flag[2:]}" if kind is bool else flag,
            help=description,
            metavar=form.metavar,
            envvar=variable if self.environment and form.environment else None,
        )
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def take(self, values: dict[str, Any]) -> Given:
        taken = {name: values.pop(name) for name in self.names}
        return {name: _form(name).parse(each) for name, each in taken.items() if each is not None}


SoloLoadFlags = Annotated[
    Given, Flags(LoadSettings, without=("max_batch", "max_queue"), environment=True)
]
"""For a command that runs one sequence at a time."""


def check_options(fields: Given) -> GenerateOptions:
    """Refuse a bad option before the model is loaded. No given length is `UNLIMITED`."""
    return GenerateOptions.model_validate({"max_new_tokens": UNLIMITED} | fields)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The function that typer is given for a command."""
    groups: dict[str, Flags] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if isinstance(flags := get_args(parameter.annotation)[-1], Flags):
            groups[name] = flags
            parameters += map(flags.parameter, flags.names)
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
    spellings = {
        each.name: _flag(each.name)
        for each in parameters
        if isinstance(get_args(each.annotation)[-1], typer.models.OptionInfo)
    }

    def run(**values: Any) -> None:
        with exiting_on_mistakes(spellings):
            given = {name: flags.take(values) for name, flags in groups.items()}
            command(**values, **given)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
