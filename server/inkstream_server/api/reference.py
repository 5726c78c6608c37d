"""What /docs needs in the OpenAPI schema to try each route: examples, and a way to send the key."""

from functools import cache
from typing import Any

from fastapi import FastAPI

from inkstream_server.api.examples import BODIES


def complete_schema(app: FastAPI, model_name: str, needs_key: bool) -> None:
    generated = app.openapi

    @cache
    def openapi() -> dict[str, Any]:
        schema = generated()
        paths = schema["paths"]
        for path, body in BODIES.items():
            paths[path]["post"]["requestBody"]["content"]["application/json"]["example"] = body
        paths["/v1/models/{name}"]["get"]["parameters"][0]["example"] = model_name
        if needs_key:
            schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            schema["security"] = [{"key": []}]
        return schema

    app.openapi = openapi  # type: ignore[method-assign]  # as FastAPI's manual does it
