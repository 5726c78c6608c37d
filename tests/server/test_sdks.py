"""OpenAI's and Anthropic's own clients, on a real model that seldom calls a tool by itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import jsonschema
import openai
import pytest

from inkstream import load
from tests.support.serving import serving

SEEDS = range(50)
STREAMED_SEEDS = range(0, 50, 5)
LIMIT = 200
ASK = [{"role": "user", "content": "What is the weather like in Oslo?"}]
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 24}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def dialects():
    """Each gives an answer's text, its calls, and whether it ended as it should."""
    with (
        load("HuggingFaceTB/SmolLM2-135M-Instruct") as model,
        serving(model) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as first,
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as second,
    ):
        yield [partial(chat, first), partial(responses, first), partial(messages, second)]


def answer_from(route, stream, final, **fields):
    if not stream:
        return route.create(model="any", **fields)
    with route.stream(model="any", **fields) as events:
        return final(events)


def chat(client, stream, call, **extra):
    def final(events):
        list(events)
        return events.current_completion_snapshot

    function = WEATHER | {"parameters": SCHEMA}
    tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    fields = {"messages": ASK, "max_tokens": LIMIT, "extra_body": extra}
    fields |= tools | {"parallel_tool_calls": False} if call else {}
    (choice,) = answer_from(client.chat.completions, stream, final, **fields).choices
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    return message.content or "", calls, choice.finish_reason == ("tool_calls" if call else "stop")


def responses(client, stream, call, **extra):
    def final(events):
        pieces = "".join(event.delta for event in events if event.type.endswith(".delta"))
        response = events.get_final_response()
        assert pieces == (response.output[0].arguments if call else response.output_text)
        return response

    tool = WEATHER | {"type": "function", "parameters": SCHEMA}
    fields = {"input": ASK, "max_output_tokens": LIMIT, "extra_body": extra}
    if call:
        fields |= {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    response = answer_from(client.responses, stream, final, **fields)
    calls = [(c.name, json.loads(c.arguments)) for c in response.output if c.type != "message"]
    return response.output_text, calls, response.status == "completed"


def messages(client, stream, call, **extra):
    fields = {"messages": ASK, "max_tokens": LIMIT, "extra_body": extra}
    if call:
        choice = {"type": "any", "disable_parallel_tool_use": True}
        fields |= {"tools": [WEATHER | {"input_schema": SCHEMA}], "tool_choice": choice}
    message = answer_from(client.messages, stream, lambda it: it.get_final_message(), **fields)
    text = "".join(block.text for block in message.content if block.type == "text")
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    return text, calls, message.stop_reason == ("tool_use" if call else "stop_sequence")


def agreed_answers(dialects, seeds, streamed_seeds, **fields):
    """The one answer that each seed gets in every dialect, whole and streamed."""
    with ThreadPoolExecutor(32) as pool:
        futures = [
            [
                pool.submit(ask, stream, seed=seed, **fields)
                for ask in dialects
                for stream in {False, seed in streamed_seeds}
            ]
            for seed in seeds
        ]
        answers = [[future.result() for future in row] for row in futures]
    assert answers == [[row[0]] * len(row) for row in answers]
    return [row[0] for row in answers]


def test_every_seed_gives_a_valid_call_when_one_is_required(dialects):
    answers = agreed_answers(dialects, SEEDS, STREAMED_SEEDS, call=True)
    for text, ((name, arguments),), ended in answers:
        assert (text, name, ended) == ("", WEATHER["name"], True)
        jsonschema.validate(arguments, SCHEMA)
    assert len(set(map(str, answers))) > 1


def test_streamed_text_adds_up_to_the_whole_answer(dialects):
    for text, calls, ended in agreed_answers(dialects, [0, 1], [0, 1], call=False, stop=[",", "."]):
        assert (bool(text), calls, ended) == (True, [], True)
