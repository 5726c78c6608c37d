"""A JSON schema as a rule of a grammar, and as a check of the finished answer."""

import json
from typing import Any

from inkstream.errors import RequestError

MAX_SCHEMA_CHARACTERS = 131_072

# Free whitespace would let a small model fill its whole answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Schema:
    """Errors name `param`."""

    def __init__(self, schema: dict[str, Any], param: str) -> None:
        self._param = param
        try:
            text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{param} is not plain JSON: {error}", param) from None
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise RequestError(
                f"{param} has more than the limit of {MAX_SCHEMA_CHARACTERS} characters", param
            )
        self.rule = f"%json {text}"
        """The right side of a Lark rule."""

    def check(self, text: str) -> None:
        """Refuse a finished answer that is not valid."""
        try:
            json.loads(text)
        except ValueError as error:
            raise RequestError(f"the answer is not JSON: {error}", self._param) from None
