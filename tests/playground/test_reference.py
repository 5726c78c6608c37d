"""Both pages under a path prefix and behind a key, and every example on /docs."""

import threading
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from inkstream_server.app import create_app
from inkstream_server.hosting.server import bind, url_of
from inkstream_server.settings import Settings
from tests.playground.driving import KEY, press, unlock
from tests.support.chat import chat_model
from tests.support.serving import serving, wait_until


@contextmanager
def mounted(app, prefix):
    """Serve `app` as a part of another, as Ray does with a route prefix."""
    outer = Starlette(
        routes=[Mount(prefix, app)], lifespan=lambda _: app.router.lifespan_context(app)
    )
    server = uvicorn.Server(uvicorn.Config(outer, log_config=None))
    with bind("127.0.0.1", 0) as listener:
        url = url_of(listener) + prefix
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def model():
    with chat_model() as model:
        yield model


@pytest.fixture
def url(model, embedder):
    models = {"talk": model, "find": embedder}
    with mounted(create_app(models, Settings(api_keys=(KEY,))), "/some/prefix") as url:
        yield url


def test_the_playground_works_under_a_prefix(tab, url):
    tab.goto(url)
    unlock(tab, KEY)
    tab.get_by_label("Message").fill("Hi")
    tab.get_by_label("New tokens", exact=True).fill("1")
    press(tab, "Send")
    expect(tab.locator("#count")).to_have_text("1")
    expect(tab.locator("#snippet")).to_contain_text(f"{url}/v1/chat/completions")


def execute(tab, block, url):
    with tab.expect_response(lambda each: each.url.startswith(url)) as answer:
        block.get_by_role("button", name="Execute").click()
    return answer.value


def test_the_example_of_every_route_succeeds(tab, url):
    authorized = {"Authorization": f"Bearer {KEY}".encode()}
    paths = httpx.get(f"{url}/openapi.json", headers=authorized).json()["paths"]
    fetched = []
    tab.on("request", lambda request: fetched.append(request.url))
    tab.goto(f"{url}/docs")
    unlock(tab, "guess")
    expect(tab.get_by_role("alert")).to_contain_text("does not accept this API key")
    unlock(tab, KEY)
    for path, operations in paths.items():
        for method, operation in operations.items():
            if body := operation.get("requestBody"):
                assert "example" in body["content"]["application/json"], (
                    f"{path} needs an entry in api/examples.py"
                )
            block = tab.locator(f".opblock-{method}:has([data-path='{path}'])")
            block.locator(".opblock-summary-control").click()
            if body:
                expect(block.locator("textarea")).not_to_be_empty()
            answer = execute(tab, block, url)
            assert answer.status == 200, f"{path}: {answer.text()}"
            expect(block.locator(".live-responses-table")).to_contain_text("200")
            block.locator(".opblock-summary-control").click()
    assert [each for each in fetched if not each.startswith(url)] == []


def test_execute_waits_until_its_operation_is_resolved(tab, model):
    """Swagger UI resolves an operation on a timer, so a stopped clock holds it unresolved."""
    tab.clock.install(time=0)
    with serving(model) as url:
        tab.goto(f"{url}/docs")
        block = tab.locator(".opblock-get:has([data-path='/health'])")
        expect(block).to_be_visible()
        tab.clock.pause_at(3600)
        block.locator(".opblock-summary-control").click()
        block.get_by_role("button", name="Execute").click(force=True)
        tab.clock.resume()
        assert execute(tab, block, url).status == 200


def test_the_reference_asks_for_no_key_where_there_is_none(tab, model):
    with serving(model) as url:
        tab.goto(f"{url}/docs")
        expect(tab.locator("[data-path='/generate']")).to_be_visible()
        expect(tab.get_by_label("API key")).to_be_hidden()
        expect(tab.get_by_role("button", name="Authorize")).to_be_hidden()
