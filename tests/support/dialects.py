"""Answers of /v1/responses and /v1/messages, held to the types of the two SDKs."""

import json

from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.http import events_of

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT = "<think>\nTwo cities.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
TWO_CALLS = f"{THOUGHT}Wait.\n{CALL % 'Köln'}\n{CALL % 'Oslo'}"

_ADAPTERS = {
    "/v1/responses": (TypeAdapter(Response), TypeAdapter(ResponseStreamEvent)),
    "/v1/messages": (TypeAdapter(Message), TypeAdapter(RawMessageStreamEvent)),
}
_ADDITIONS = {
    ("Response", "seed"),
    ("Message", "seed"),
    ("Delta", "seed"),
    ("ResponseErrorEvent", "error"),
    ("ResponseFunctionCallArgumentsDoneEvent", "name"),
}


def _unknown_keys(value):
    if isinstance(value, list):
        return {key for item in value for key in _unknown_keys(item)}
    if not isinstance(value, BaseModel):
        return set()
    own = {(type(value).__name__, key) for key in value.model_extra}
    return own | _unknown_keys(list(vars(value).values()))


def _checked(adapter, data):
    assert _unknown_keys(adapter.validate_json(json.dumps(data), strict=True)) <= _ADDITIONS
    return data


def checked_answer(response):
    assert response.status_code == 200, response.text
    return _checked(_ADAPTERS[response.url.path][0], response.json())


def checked_events(response):
    events = events_of(response)
    assert all(name == data["type"] for name, data in events)
    return [_checked(_ADAPTERS[response.url.path][1], data) for _, data in events]
