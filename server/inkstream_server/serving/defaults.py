"""What a request gets for each option that it leaves out."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import ValidationError

from inkstream.errors import RequestError
from inkstream.language_model import ModelCard
from inkstream.options import UNLIMITED, GenerateOptions
from inkstream_server.http.errors import first_problem

Kind = Literal["generate", "completions", "chat"]
Given = Mapping[str, Any]
"""The fields of `GenerateOptions` that a request has set."""

_CONSTRAINTS = ("json_schema", "regex")


class Defaults:
    """In rising order: `GenerateOptions`, the kind of request, the model, and the operator."""

    def __init__(self, card: ModelCard, chosen: Given) -> None:
        model = {"overflow": "slide"} if card.slides else {}
        chat = {"overflow": "stop", "max_new_tokens": UNLIMITED, **card.chat_defaults}
        self._fields: dict[Kind, Given] = {
            "generate": {"overflow": "error", **model, **chosen},
            "completions": {"overflow": "stop", **model, **chosen},
            "chat": {**chat, **model, **chosen},
        }

    def options(self, kind: Kind, given: Given) -> GenerateOptions:
        """A default gives way wherever it would conflict with what the request has set."""
        fields = dict(self._fields[kind])
        if any(name in given for name in _CONSTRAINTS):
            fields |= dict.fromkeys(_CONSTRAINTS)
        if "min_new_tokens" in fields and "max_new_tokens" in given:
            fields["min_new_tokens"] = min(fields["min_new_tokens"], given["max_new_tokens"])
        fields |= given
        if fields.get("max_new_tokens") == UNLIMITED:
            if given.get("overflow") == "slide":
                problem = 'overflow "slide" has no end, so it needs a limit on new tokens'
                raise RequestError(problem, "max_new_tokens")
            fields["overflow"] = "stop"
        try:
            return GenerateOptions.model_validate(fields)
        except ValidationError as error:
            raise first_problem(error.errors()) from None

    def describe(self) -> dict[Kind, dict[str, Any]]:
        """Every option of every kind of request. No limit on new tokens shows as None."""
        described = {kind: self.options(kind, {}).model_dump() for kind in get_args(Kind)}
        for fields in described.values():
            if fields["max_new_tokens"] == UNLIMITED:
                fields["max_new_tokens"] = None
        return described
