"""A JSON schema as a rule of a grammar, and as a check of the finished answer."""

import json
from typing import Any

from inkstream.errors import RequestError
from inkstream.sampling.grammar.native import on_large_stack
from inkstream.sampling.grammar.schemas.narrowing import narrowed
from inkstream.sampling.grammar.schemas.nodes import SchemaError, read_schema
from inkstream.sampling.grammar.schemas.validation import Validator

MAX_SCHEMA_CHARACTERS = 131_072
NARROWING_SECONDS = 2.0
CHECKING_SECONDS = 0.2


class Schema:
    """Errors name `param`."""

    def __init__(self, schema: dict[str, Any], param: str) -> None:
        self._param = param
        self._validator = Validator()
        try:
            text = json.dumps(schema, allow_nan=False)
            plain = json.loads(text)
            json.dumps(plain, ensure_ascii=False).encode()  # refuses a lone surrogate
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{param} is not plain JSON: {error}", param) from None
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise RequestError(
                f"{param} has more than the limit of {MAX_SCHEMA_CHARACTERS} characters", param
            )
        try:
            self.rule = on_large_stack(lambda: self._narrow(plain))
            """The right side of a Lark rule."""
        except SchemaError as error:
            raise RequestError(f"{param} cannot be used: {error}", param) from None

    def check(self, text: str) -> None:
        """Refuse a finished answer that is not valid."""
        try:
            with self._validator.within(CHECKING_SECONDS):
                fault = self._validator.fault(json.loads(text), self._root)
        except (SchemaError, ValueError) as error:
            fault = f"it could not be checked: {error}"
        if fault:
            raise RequestError(f"the answer is not valid under {self._param}: {fault}", self._param)

    def _narrow(self, schema: dict[str, Any]) -> str:
        with self._validator.within(NARROWING_SECONDS):
            self._root = read_schema(schema, self._validator.check_time)
            return f"%lark {{\n{narrowed(self._root, self._validator)}\n}}"
