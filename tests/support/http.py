"""Reading the server's answers, and sending what an HTTP library would not."""

import json
import socket
from contextlib import contextmanager

import httpx

from tests.support.serving import PATIENCE_SECONDS, serving


def client_of(url):
    return httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False, verify=False)


@contextmanager
def talking_to(model, **settings):
    """Serve `model`, and yield a client of it."""
    with serving(model, **settings) as url, client_of(url) as client:
        yield client


def events_of(response):
    """Each server-sent event, as its name and its data."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, rest = response.content.decode("ascii").split("\n\n")
    assert not rest
    return [
        (name.removeprefix("event: "), json.loads(data.removeprefix("data: ")))
        for name, data in (event.split("\n") for event in events)
    ]


def error_of(response, status):
    """The error of a response, which must have this status and the documented form."""
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error"}
    error = response.json()["error"]
    assert error.keys() == {"type", "message", "param", "code"}
    return error


def raw_post(client, body, length=None, path="/generate"):
    """A socket on which `body` has been sent, announced as `length` bytes."""
    address = client.base_url.host, client.base_url.port
    connection = socket.create_connection(address, PATIENCE_SECONDS)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection
