"""How fast the Python client reads a stream, and how long it takes to import.

A second process replays ready-made events over loopback, so no model sets the pace. The server
sends all the events that are ready in one write: one at a time while it keeps up with the engine,
and several when it is busy. Both are measured.
"""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing import Process
from statistics import median

from inkstream_client import AsyncClient, Client

TOKENS = 32_000
RUNS = 5
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TIME_IMPORT = (
    "import time; began = time.perf_counter(); import inkstream_client; "
    "print(time.perf_counter() - began)"
)


def event(name: str, data: object) -> bytes:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()


def replay(listener: socket.socket, events_per_write: int) -> None:
    usage = {"prompt_tokens": 1, "completion_tokens": TOKENS, "cached_tokens": 0}
    done = {"text": " the" * TOKENS, "finish_reason": "length", "seed": 1, "usage": usage}
    batch = event("token", {"id": 262, "text": " the"}) * events_per_write
    writes = [*[batch] * (TOKENS // events_per_write), event("done", done), b""]
    answer = HEAD + b"".join(b"%x\r\n%s\r\n" % (len(write), write) for write in writes)
    while True:
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(answer)
            while connection.recv(65536):  # closing with input unread would reset the connection
                pass


def read_blocking(url: str) -> float:
    with Client(url) as client:
        began = time.perf_counter()
        count = sum(1 for _ in client.stream(""))
        return count / (time.perf_counter() - began)


async def read_async(url: str) -> float:
    async with AsyncClient(url) as client:
        began = time.perf_counter()
        count = sum([1 async for _ in client.stream("")])
        return count / (time.perf_counter() - began)


def typical(measure: Callable[[], float]) -> float:
    return median(measure() for _ in range(RUNS))


def report(events_per_write: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = Process(target=replay, args=(listener, events_per_write), daemon=True)
        server.start()
        blocking = typical(lambda: read_blocking(url))
        asynchronous = typical(lambda: asyncio.run(read_async(url)))
        server.terminate()
    print(
        f"{events_per_write:2} per write: Client {blocking:,.0f} events/s, "
        f"AsyncClient {asynchronous:,.0f} events/s"
    )


if __name__ == "__main__":
    for size in (1, 16):
        report(size)
    seconds = typical(lambda: float(subprocess.check_output([sys.executable, "-c", TIME_IMPORT])))
    print(f"import: {seconds:.3f} s")
