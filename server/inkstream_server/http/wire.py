"""JSON and server-sent events, as they go over the wire."""

import json
from dataclasses import fields
from typing import Any

from starlette.responses import Response


def _present_fields(result: Any) -> dict[str, object]:
    values = ((field.name, getattr(result, field.name)) for field in fields(result))
    return {name: value for name, value in values if value is not None}


to_json = json.JSONEncoder(default=_present_fields, check_circular=False).encode
"""ASCII only, since common clients split lines on U+2028. A dataclass omits fields set to None."""


def event(data: str, name: str | None = None) -> str:
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return to_json(content).encode()
