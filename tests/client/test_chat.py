"""Chat through both clients gives the library's reply, and a crowd of calls loses none."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from inkstream_client import AsyncClient, Client, InvalidRequestError
from tests.chat.families import FAMILIES
from tests.client.servers import watched
from tests.support.chat import chat_model, marked_tokenizer
from tests.support.serving import serving

SIDES = {"type": "object", "properties": {"side": {"enum": ["l", "r"]}}, "required": ["side"]}
TOOLS = [{"type": "function", "function": {"name": "turn", "parameters": SIDES}}]


@pytest.fixture(scope="module")
def served():
    template = FAMILIES["JSON in tags"][0].replace("assistant: ", "assistant: <think>\n", 1)
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    with chat_model(marked_tokenizer(template, added=tags)) as model, serving(model) as url:
        yield model, url


def comparable(reply):
    calls = [(call.id, call.function.name, call.function.arguments) for call in reply.tool_calls]
    scores = reply.logprobs and [(token.text, token.logprob) for token in reply.logprobs]
    usage = asdict(reply.usage) | {"cached_tokens": 0}
    return reply.text, reply.reasoning, calls, reply.finish_reason, reply.seed, usage, scores


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_new_tokens": 9}, "length"),
        ({"regex": "[a-z]{5}", "logprobs": 2}, "stop"),
        ({"regex": "[a-z]+"}, "eos"),
        ({"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}, "tool_calls"),
    ],
)
def test_a_reply_is_the_librarys_whole_or_streamed(connect, served, options, reason):
    model, url = served
    token = model.tokenizer.raw.token_to_id
    eager = {} if reason == "length" else {token("</think>"): 2.5, token("<|im_end|>"): 1.0}
    options = {"seed": 1, "logit_bias": eager, **options}
    client, expected = connect(url), model.chat("Hi", **options)
    assert expected.finish_reason == reason
    assert expected.reasoning

    reply = client.chat("Hi", **options)
    with client.stream_chat("Hi", **options) as stream:
        chunks = list(stream)
    assert comparable(reply) == comparable(stream.result) == comparable(expected)
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert "".join(chunk.reasoning for chunk in chunks) == reply.reasoning
    assert chunks[-1].tool_calls == reply.tool_calls

    history = [{"role": "user", "content": "Hi"}, reply.message, {"role": "user", "content": "?"}]
    follow_up = {"seed": 2, "max_new_tokens": 4}
    assert comparable(client.chat(history, **follow_up)) == comparable(
        model.chat(history, **follow_up)
    )


def test_a_model_without_a_template_says_so(client):
    with pytest.raises(InvalidRequestError, match="no chat template"):
        client.chat("Hi")


def test_more_calls_than_the_server_admits_wait_in_the_client():
    settings = {"max_retries": 0, "max_in_flight": 3}

    async def gathered(url):
        async with AsyncClient(url, **settings) as client:
            return await asyncio.gather(*(client.generate("a", seed=seed) for seed in range(20)))

    with watched(max_batch=2, max_queue=1) as server, Client(server.url, **settings) as client:
        answers = asyncio.run(gathered(server.url))
        with ThreadPoolExecutor(20) as threads:
            streamed = threads.map(lambda seed: list(client.stream("a", seed=seed)), range(20))
        assert list(streamed) == [answer.tokens for answer in answers]
