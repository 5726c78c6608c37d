import asyncio
from contextlib import ExitStack, closing, contextmanager

import pytest

from inkstream_client import AsyncClient, Client
from tests.client.servers import watched


class Blocking:
    """Makes an `AsyncClient`, or one of its streams, look like its blocking twin."""

    def __init__(self, inner, run):
        self._inner = inner
        self._run = run

    def __getattr__(self, name):
        method = getattr(self._inner, name)
        return lambda *arguments, **keywords: self._run(method(*arguments, **keywords))

    def close(self):
        self.aclose()

    @property
    def result(self):
        return self._inner.result

    def stream(self, *arguments, **keywords):
        return self._entered(self._inner.stream(*arguments, **keywords))

    def stream_chat(self, *arguments, **keywords):
        return self._entered(self._inner.stream_chat(*arguments, **keywords))

    @contextmanager
    def _entered(self, stream):
        self._run(stream.__aenter__())
        try:
            yield Blocking(stream, self._run)
        finally:
            self._run(stream.__aexit__(None, None, None))

    def __iter__(self):
        tokens = aiter(self._inner)
        while token := self._run(anext(tokens, None)):
            yield token


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    monkeypatch.delenv("INKSTREAM_URL", raising=False)
    monkeypatch.delenv("INKSTREAM_API_KEY", raising=False)


@pytest.fixture
def connectors():
    """For each kind of client, a function that makes one and closes it after the test."""
    with asyncio.Runner() as runner, ExitStack() as clients:

        def blocking(*arguments, **keywords):
            return clients.enter_context(Client(*arguments, **keywords))

        def asynchronous(*arguments, **keywords):
            run = runner.get_loop().run_until_complete
            client = Blocking(AsyncClient(*arguments, **keywords), run)
            return clients.enter_context(closing(client))

        yield {"blocking": blocking, "asyncio": asynchronous}


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, connectors):
    """A test that uses this runs once for each kind of client."""
    return connectors[request.param]


@pytest.fixture(scope="module")
def _running_server():
    with watched() as server:
        yield server


@pytest.fixture
def server(_running_server):
    _running_server.requests.clear()
    yield _running_server
    _running_server.gate.open()


@pytest.fixture
def client(connect, server):
    return connect(server.url)
