"""API keys, the origin check, and who shares a prefix cache with whom."""

import pytest

from tests.support.http import client_of, error_of, talking_to
from tests.support.models import tiny_model
from tests.support.serving import hosted

KEYS = ("first-key", "second-key")
FRIEND = "https://friend.example"
BODY = {"prompt": "a long enough prompt to fill two whole pages", "max_new_tokens": 1}


@pytest.fixture
def model():
    with tiny_model() as model:
        yield model


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_every_route_that_uses_the_model_needs_a_key(model):
    routes = [("GET", "/info"), ("GET", "/tokenizer_info")]
    routes += [("POST", path) for path in ("/generate", "/tokenize", "/detokenize")]
    wrong = ["Bearer", "Bearer first", "Bearer first-key2", "Basic first-key", "first-key", b"\xff"]
    with talking_to(model, api_keys=KEYS) as client:
        assert client.get("/health").status_code == 200
        for method, path in routes:
            for headers in [{}, *({"Authorization": value} for value in wrong)]:
                response = client.request(method, path, headers=headers, json=BODY)
                assert error_of(response, 401)["type"] == "authentication_error"
                assert response.headers["WWW-Authenticate"] == "Bearer"
                assert "first" not in response.text
        for headers in [*map(bearer, KEYS), {"Authorization": "bearer first-key"}]:
            assert client.post("/generate", json=BODY, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({}, [200, 200, 200, 403, 403, 403, 403, 403]),
        ({"api_keys": KEYS}, [200, 200, 200, 200, 403, 403, 403, 403]),
        ({"cors_origins": (FRIEND,)}, [200, 200, 200, 403, 403, 200, 403, 403]),
        ({"cors_origins": ("*",)}, [200] * 8),
    ],
    ids=str,
)
def test_which_pages_may_call(model, settings, statuses):
    pages = [  # each is sent to the loopback server, with these Origin and Host headers
        ("http://localhost:8000", "localhost:8000"),
        ("http://127.0.0.1:8000", "127.0.0.1:8000"),
        ("http://[::1]:8000", "[::1]:8000"),
        ("http://named.example", "named.example"),
        ("http://localhost:3000", "localhost:8000"),
        (FRIEND, "localhost:8000"),
        (f"{FRIEND}.other.example", "localhost:8000"),
        ("null", "localhost:8000"),
    ]
    with talking_to(model, **settings) as client:
        client.headers.update(bearer(KEYS[0]))
        assert client.post("/generate", json=BODY, headers={"Host": "proxy.example"}).is_success
        responses = [
            client.post("/generate", json=BODY, headers={"Origin": origin, "Host": host})
            for origin, host in pages
        ]
    assert [response.status_code for response in responses] == statuses
    assert all(error_of(response, 403) for response in responses if response.is_error)


def test_an_allowed_page_can_ask_first_without_a_key_and_can_read_a_refusal(model):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    with talking_to(model, api_keys=KEYS, cors_origins=(FRIEND,)) as client:
        client.headers["Origin"] = FRIEND
        responses = client.options("/generate", headers=asking), client.post("/generate", json=BODY)
    assert [response.status_code for response in responses] == [200, 401]
    assert all(each.headers["Access-Control-Allow-Origin"] == FRIEND for each in responses)


@pytest.mark.parametrize(
    ("settings", "cached"),
    [
        ({}, [0, 32, 32]),
        ({"host": "localhost"}, [0, 32, 32]),
        ({"host": "0.0.0.0"}, [0, 0, 0]),
        ({"host": "0.0.0.0", "prefix_cache": "on"}, [0, 32, 32]),
        ({"host": "0.0.0.0", "api_keys": KEYS}, [0, 32, 0]),
        ({"api_keys": KEYS, "prefix_cache": "off"}, [0, 0, 0]),
    ],
    ids=str,
)
def test_prefixes_are_shared_within_a_key_or_on_loopback(model, settings, cached):
    """`host` only informs the policy here: the test's server is always on loopback."""
    with talking_to(model, **settings) as client:
        keys = KEYS[0], KEYS[0], KEYS[1]
        answers = [client.post("/generate", json=BODY, headers=bearer(key)).json() for key in keys]
        assert client.get("/info", headers=bearer(KEYS[0])).json()["prefix_cache"] == any(cached)
    assert [answer["usage"]["cached_tokens"] for answer in answers] == cached


def test_a_key_may_come_as_x_api_key(model):
    with talking_to(model, api_keys=KEYS) as client:
        assert client.get("/info", headers={"X-Api-Key": KEYS[1]}).is_success
        refusal = error_of(client.get("/info", headers={"X-Api-Key": "first"}), 401)
    assert refusal["code"] == "invalid_api_key"


@pytest.mark.parametrize("prefix", ["/llm", "/v1"])
def test_a_path_prefix_changes_nothing(model, prefix):
    """Ray's proxy and a mount both leave the prefix in the path, and name it as `root_path`."""
    with hosted(model, api_keys=KEYS) as (url, server, _), client_of(url + prefix) as client:
        server.config.app.root_path = prefix
        for path in ("/health", "/", "/playground/main.js", url + prefix):
            assert client.get(path, follow_redirects=True).status_code == 200
        error_of(client.get("/info"), 401)
        client.headers.update(bearer(KEYS[0]))
        for body in ("{}", "[" * 100):  # refused by the route, and before it
            error_of(client.post("/v1/completions", content=body), 400)
            error_of(client.post("/generate", content=body), 422)
        assert 'route="/generate",status="422"} 2' in client.get("/metrics").text
