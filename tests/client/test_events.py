"""Streams that are chopped up, padded or broken."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inkstream_client import ServerError, StreamCutError, UnavailableError
from inkstream_client.events import EventReader, TokenEvents
from tests.client.servers import LONG, SUMMARY, Reply, event, events, scripted, watched

TOKEN = event("token", {"id": 1, "text": "a"})
DONE = event("done", SUMMARY)
NEVER_SENT = events(DONE)
HELD_SERVER = """
import sys
from tests.client.servers import watched
with watched() as server:
    server.gate.allow(0)
    print(server.url, flush=True)
    input()
    server.gate.allow(6)
    sys.stdin.read()
"""


@given(
    texts=st.lists(st.text("a :\r\n\x85\u2028é🙂"), max_size=5),
    padding=st.sampled_from(["", ": keep-alive\n\n", ":\n", "event: news\ndata: ?\n\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    size=st.integers(1, 200),
)
def test_chunk_boundaries_and_comments_change_nothing(texts, padding, newline, size):
    parts = ["", *(event("token", {"id": 1, "text": text}) for text in texts), DONE]
    wire = padding.join(parts).replace("\n", newline).encode()
    reader = EventReader(TokenEvents())
    chunks = [wire[start : start + size] for start in range(0, len(wire), size)]
    assert [token.text for chunk in chunks for token in reader.feed(chunk)] == texts
    assert reader.result.seed == SUMMARY["seed"]


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (events(TOKEN), StreamCutError),
        (events(TOKEN, DONE[:-1]), StreamCutError),
        (events(TOKEN, **{"Content-Length": "999"}), StreamCutError),
        (events(TOKEN, "event: token\ndata: {\n\n"), ServerError),
    ],
)
def test_a_broken_stream_raises_after_its_tokens_and_is_not_retried(connect, reply, error):
    with scripted(reply, NEVER_SENT) as (url, unsent), connect(url).stream("a") as stream:
        tokens = iter(stream)
        assert next(tokens).text == "a"
        with pytest.raises(error):
            next(tokens)
    assert unsent == [NEVER_SENT]


def test_a_cut_after_done_loses_nothing(connect):
    reply = events(": hello\n\n", TOKEN, DONE, **{"Content-Length": "999"})
    with scripted(reply) as (url, _), connect(url).stream("a") as stream:
        assert list(stream) == stream.result.tokens


def test_another_kind_of_server_is_named_as_such(connect):
    page = Reply(200, "<h1>It works</h1>")
    with scripted(page, page) as (url, _):
        client = connect(url)
        with pytest.raises(ServerError, match="Check the URL"):
            client.generate("a")
        with pytest.raises(ServerError, match="Check the URL"), client.stream("a") as stream:
            list(stream)


def test_an_engine_that_stops_in_mid_stream(connect):
    with watched() as server:
        server.gate.allow(4)
        client = connect(server.url)
        with client.stream(**LONG) as stream:
            tokens = iter(stream)
            next(tokens)
            server.fail_engine()
            with pytest.raises(UnavailableError, match="the engine has"):
                list(tokens)
        assert client.health() is False


def test_a_server_that_is_killed_in_mid_stream(connectors, pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", HELD_SERVER],
        cwd=pytestconfig.rootpath,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        url = process.stdout.readline().strip()
        streams = [connect(url).stream(**LONG) for connect in connectors.values()]
        with streams[0] as first, streams[1] as second:
            print("Take a few steps", file=process.stdin, flush=True)
            begun = [iter(first), iter(second)]
            assert all(next(tokens) for tokens in begun)
            process.kill()
            for tokens in begun:
                with pytest.raises(StreamCutError, match="was lost"):
                    list(tokens)
