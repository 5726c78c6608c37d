"""Idle connections: how long they stay, and that they never lock anyone out."""

import resource
import socket
from contextlib import ExitStack

import pytest

from inkstream_server.hosting import connection, lobby
from inkstream_server.hosting import server as hosting
from tests.support.http import client_of, talking_to
from tests.support.models import tiny_model
from tests.support.serving import PATIENCE_SECONDS, complaints_in, hosted

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def model():
    with tiny_model() as model:
        yield model


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE_SECONDS)


def check_health(link):
    link.sendall(HEALTH)
    answer = b""
    while not answer.endswith(b"}"):
        answer += (piece := link.recv(1024))
        assert piece, "the connection is closed"
    assert answer.startswith(b"HTTP/1.1 200")


def test_an_idle_connection_outlives_the_time_for_headers_until_its_own(model, monkeypatch):
    monkeypatch.setattr(connection, "CLIENT_TIMEOUT_SECONDS", 0.3)
    with hosted(model) as (url, server, _), client_of(url) as client, connect(client) as idle:
        assert server.config.timeout_keep_alive == 75
        check_health(idle)
        with connect(client) as silent:
            assert silent.recv(1) == b""
        check_health(idle)
    with talking_to(model, keep_alive_seconds=1) as client, connect(client) as idle:
        check_health(idle)
        assert idle.recv(1) == b""


def test_the_longest_idle_gives_way_when_files_run_short(model, monkeypatch, caplog):
    monkeypatch.setattr(hosting, "raise_file_limit", lambda: lobby.SPARE_FILES + 3)
    with talking_to(model) as client, ExitStack() as stack:
        links = []
        for _ in range(6):
            links.append(stack.enter_context(connect(client)))
            check_health(links[-1])
        assert [link.recv(1) for link in links[:3]] == [b""] * 3
        check_health(links[3])
    (warning,) = complaints_in(caplog)
    assert "file descriptors" in warning.getMessage()


def test_the_soft_file_limit_is_raised():
    before = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        raised = lobby.raise_file_limit()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (raised, hard)
        assert raised in (hard, lobby.MAX_FILES)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
