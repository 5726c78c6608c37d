"""Every way of leaving early, as the server's engine sees it. The client itself stays open."""

import asyncio
import signal
import threading

import pytest

from inkstream_client import AsyncClient, Client, TimedOutError
from tests.client.servers import LONG
from tests.support.serving import wait_until


@pytest.fixture(autouse=True)
def _hold_the_engine_after_a_few_tokens(server):
    server.gate.allow(4)


async def read_all(client):
    async for _ in client.stream(**LONG):
        pass


def test_leaving_the_block(client, server):
    with client.stream(**LONG) as stream:
        tokens = iter(stream)
        next(tokens)
    server.expect_cancellation()


def test_leaving_the_block_before_reading(client, server):
    with client.stream(**LONG):
        pass
    server.expect_cancellation()


def test_breaking_out_of_the_loop(server):
    with Client(server.url) as client:
        stream = client.stream(**LONG)
        for _ in stream:
            break
        server.expect_cancellation()


def test_breaking_out_of_the_async_loop(server):
    async def main():
        async with AsyncClient(server.url) as client:
            stream = client.stream(**LONG)
            async for _ in stream:
                break
            await asyncio.to_thread(server.expect_cancellation)

    asyncio.run(main())


@pytest.mark.parametrize("streaming", [True, False])
def test_ctrl_c(server, streaming):
    tokens = []

    def press():
        wait_until(lambda: tokens if streaming else server.requests)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell's background job starts with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Client(server.url) as client:
            threading.Thread(target=press).start()
            with pytest.raises(KeyboardInterrupt):
                tokens.extend(
                    client.stream(**LONG) if streaming else client.generate(**LONG).tokens
                )
            server.expect_cancellation()
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("call", [read_all, lambda client: client.generate(**LONG)])
def test_cancelling_the_task(server, call):
    async def main():
        async with AsyncClient(server.url) as client:
            task = asyncio.create_task(call(client))
            await asyncio.to_thread(wait_until, lambda: server.requests and server.gate.blocked)
            task.cancel()
            await asyncio.to_thread(server.expect_cancellation)
            assert task.cancelled()

    asyncio.run(main())


def test_a_timeout_cancels_and_is_not_retried(connect, server):
    with pytest.raises(TimedOutError):
        connect(server.url, timeout=0.3).generate(**LONG)
    wait_until(lambda: server.requests)
    server.expect_cancellation()
    assert len(server.requests) == 1
