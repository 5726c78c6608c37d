"""schemathesis sends what the OpenAPI schema allows, and what it does not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.chat import chat_model
from tests.support.serving import serving

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
EXAMPLES = 20
"""For each route."""


@pytest.fixture(scope="module")
def operations(embedder):
    with chat_model() as model, serving({"talk": model, "find": embedder}) as url:
        schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
        yield [result.ok() for result in schema.get_all_operations()]


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_no_request_makes_the_server_fail(operations, mode):
    posts = [operation for operation in operations if operation.method == "post"]
    assert len(posts) == 9
    for operation in operations if mode.is_positive else posts:

        @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def check(case):
            case.call_and_validate(checks=CHECKS)

        check()


@pytest.mark.parametrize("stream", [True, False])
def test_answers_are_as_the_schema_says(operations, stream):
    """Few random bodies get as far as the model."""
    bodies = {
        "/generate": {"prompt": "a", "logprobs": 2},
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4},
    }
    bodies = {path: body | {"stream": stream} for path, body in bodies.items()}
    bodies["/v1/embeddings"] = {"input": "a", "encoding_format": "base64" if stream else "float"}
    by_path = {operation.path: operation for operation in operations}
    for path, body in bodies.items():
        case = by_path[path].Case(body=body)
        assert case.call_and_validate(checks=CHECKS).status_code == 200
