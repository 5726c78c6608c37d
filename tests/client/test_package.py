"""The client stands alone, and keeps in step with the server's OpenAPI schema."""

import inspect
import subprocess
import sys
from dataclasses import fields

import httpx
import pytest
from pydantic import TypeAdapter
from typing_extensions import TypedDict

import inkstream_client
from inkstream import embedding
from inkstream.chat import messages
from inkstream_client import AsyncClient, ChatOptions, Client, EmbedOptions, GenerateOptions


@pytest.fixture
def schemas(server):
    return httpx.get(f"{server.url}/openapi.json").json()["components"]["schemas"]


def kinds(schema):
    """The JSON types, or the very values, that a field allows."""
    choices = schema.get("anyOf", [schema])
    return {kind for choice in choices for kind in choice.get("enum", [choice["type"]])}


def test_the_options_are_the_servers(schemas):
    served = schemas["GenerateBody"]["properties"]
    del served["prompt"], served["stream"]
    # Before Python 3.12, pydantic cannot read the standard library's TypedDict.
    options = TypedDict("options", GenerateOptions.__annotations__)
    ours = TypeAdapter(options).json_schema()["properties"]
    assert {name: kinds(ours[name]) for name in ours} == {
        name: kinds(served[name]) for name in served
    }


@pytest.mark.parametrize(
    "name", ["Alternative", "Completion", "Info", "Limits", "ModelEntry", "Token", "Usage"]
)
def test_the_results_are_the_servers(schemas, name):
    ours = {field.name for field in fields(getattr(inkstream_client, name))}
    assert ours == schemas[name]["properties"].keys()


@pytest.mark.parametrize(
    "method", ["__init__", *(n for n in vars(Client) if n[0] != "_" and n != "close")]
)
def test_both_clients_take_the_same_arguments(method):
    blocking, asynchronous = (inspect.signature(getattr(c, method)) for c in (Client, AsyncClient))
    assert blocking.parameters == asynchronous.parameters


def test_the_chat_options_are_the_librarys():
    extras = ChatOptions.__annotations__.keys() - GenerateOptions.__annotations__.keys()
    assert extras == messages.ChatOptions.model_fields.keys() - {"tools"}


def test_the_embed_options_are_the_librarys():
    assert EmbedOptions.__annotations__.keys() == {"model", *embedding.EmbedOptions.model_fields}


def test_importing_it_loads_nothing_of_the_server():
    program = "import sys, inkstream_client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "httpx" in loaded
    assert not loaded & {"inkstream", "inkstream_server", "numpy", "pydantic", "torch"}
