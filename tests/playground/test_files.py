"""What is served without a key, and under which policy."""

import httpx
import pytest

from inkstream_server.api.playground import FILES, FOLDER
from tests.client.servers import watched

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "javascript", ".svg": "image/svg"}


@pytest.fixture(scope="module")
def stranger():
    with watched(api_keys=("secret",)) as server, httpx.Client(base_url=server.url) as client:
        yield client


def test_every_file_is_served_without_a_key_under_a_strict_policy(stranger):
    assert set(FILES.values()) >= set(FOLDER.iterdir())
    for path, file in FILES.items():
        response = stranger.get(path)
        assert response.content == file.read_bytes()
        assert MEDIA_TYPES[file.suffix] in response.headers["content-type"]
        policy = response.headers["content-security-policy"]
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy.split("; "))
        assert "unsafe" not in policy
        assert path == "/docs" or "trusted-types 'none'" in policy


@pytest.mark.parametrize(
    "path",
    [
        "/info",
        "/openapi.json",
        "/playground/",
        "/playground/missing.js",
        "/playground/main.js/",
        "/playground/%2e%2e/info",
        "/playground/%2e%2e/app.py",
    ],
)
def test_nothing_else_is_open(stranger, path):
    assert stranger.get(path).status_code == 401


def test_nothing_can_be_posted_without_a_key(stranger):
    for path in ("/", "/playground/main.js", "/generate"):
        assert stranger.post(path, json={"prompt": "a"}).status_code == 401


def test_the_page_loads_under_any_name_so_that_it_can_show_a_refusal(stranger):
    origin = {"Origin": "http://example.test"}
    assert stranger.get("/playground/main.js", headers=origin).status_code == 200
    assert stranger.post("/generate", headers=origin).status_code == 403
