"""Puts the app on a socket, with uvicorn."""

import socket

import uvicorn
from fastapi import FastAPI

from inkstream.errors import InkstreamError

SHUTDOWN_SECONDS = 30


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before the model loads. Connections are refused until the server runs."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InkstreamError(
            f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port"
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        log_level="warning",
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
