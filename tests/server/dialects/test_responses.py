"""/v1/responses, on a model that writes what the test tells it to."""

import json

import openai
import pytest

from tests.support.dialects import CALL, CITY, THOUGHT, TWO_CALLS, checked_answer, checked_events
from tests.support.http import error_of

PATH = "/v1/responses"
ASK = {"role": "user", "content": "Is it warm?"}
WEATHER = {"type": "function", "name": "weather"}
TOOLS = [WEATHER | {"parameters": CITY, "strict": True}]


@pytest.fixture
def ask(client, script):
    """Gives the response, the events of its stream, and its prompt."""

    def ask(text, /, **fields):
        prompts, body = script(text), {"input": [ASK], "seed": 1} | fields
        whole = checked_answer(client.post(PATH, json=body))
        events = checked_events(client.post(PATH, json=body | {"stream": True}))
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[0]["type"] == "response.created"
        assert events[-1]["type"] == f"response.{whole['status']}"
        output = events[-1]["response"]["output"]
        assert added_up(events) == output
        assert [item | {"id": ""} for item in output] == [i | {"id": ""} for i in whole["output"]]
        return whole, events, prompts[0]

    return ask


def added_up(events):
    """The output, from the deltas alone. Each `done` event must agree with them."""
    items = []
    for event in json.loads(json.dumps(events[2:-1])):
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            assert event["item"]["status"] == "in_progress"
            items.append(event["item"])
        item = items[-1]
        assert (event["output_index"], event.get("item_id", item["id"])) == (
            len(items) - 1,
            item["id"],
        )
        if kind == "content_part.added":
            item["content"].append(event["part"])
        holder, key = (item["content"][-1], "text") if item.get("content") else (item, "arguments")
        if kind.endswith(".delta"):
            holder[key] += event["delta"]
        elif kind == "content_part.done":
            if "logprobs" in holder:
                holder["logprobs"] = event["part"]["logprobs"]
            assert event["part"] == holder
        elif kind == "output_item.done":
            item["status"] = event["item"]["status"]
            assert event["item"] == item
        elif kind.endswith(".done"):
            assert event[key] == holder[key]
    return items


def test_output_items_go_back_into_the_input(ask):
    response, _, prompt = ask(TWO_CALLS, tools=TOOLS, instructions="Be brief.")
    thought, message, *calls = output = response["output"]
    assert '"weather"' in prompt
    assert "system: Be brief." in prompt
    assert [item["content"][0]["text"] for item in (thought, message)] == ["Two cities.", "Wait."]
    assert [json.loads(call["arguments"])["city"] for call in calls] == ["Köln", "Oslo"]
    assert len({item["id"] for item in output} | {call["call_id"] for call in calls}) == 6
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] >= len("Two cities.")

    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": result}
        for call, result in zip(
            calls, ["9 C", [{"type": "input_text", "text": "2 C"}]], strict=True
        )
    ]
    _, _, prompt = ask("No.", input=[ASK, *output, *results], tools=TOOLS)
    assert f"assistant: {TWO_CALLS}<|im_end|><|im_start|>tool: 9 C" in prompt
    assert "tool: 2 C" in prompt


def test_a_call_that_is_cut_off_is_incomplete_wherever_the_cut_falls(ask, model):
    text = f"{CALL % 'A'}\n{CALL % 'B'}"
    for limit in range(0, len(model.tokenizer.encode(text)), 7):
        response, events, _ = ask(text, tools=TOOLS, max_output_tokens=limit)
        *whole, last = response["output"]
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert (response["status"], last["status"]) == ("incomplete", "incomplete")
        done = [e["arguments"] for e in events if e["type"].endswith("arguments.done")]
        assert done == [item["arguments"] for item in whole] == ['{"city": "A"}'] * len(whole)
    assert whole


def test_an_empty_answer_is_one_empty_message(ask):
    (message,) = ask("")[0]["output"]
    assert (message["status"], message["content"][0]["text"]) == ("completed", "")


@pytest.mark.parametrize(
    "choice",
    ["required", WEATHER, {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]}],
)
def test_a_tool_can_be_required(ask, client, script, choice):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    response, _, _ = ask(f"{CALL % 'A'}\n{CALL % 'B'}", **fields)
    assert (len(response["output"]), response["tool_choice"]) == (1, choice)
    script("No.")
    assert "forbidden" in error_of(client.post(PATH, json={"input": "a"} | fields), 400)["message"]


def test_only_allowed_tools_are_offered(ask):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [WEATHER]}
    prompt = ask("No.", tools=[*TOOLS, WEATHER | {"name": "clock"}], tool_choice=choice)[2]
    assert ("weather" in prompt, "clock" in prompt) == (True, False)


def test_a_failure_in_a_stream_is_raised_by_the_sdk(client, script):
    script(f"{THOUGHT}No.")
    form = {"type": "json_schema", "name": "place", "schema": CITY}
    body = {"model": "any", "input": "a", "text": {"format": form}, "stream": True}
    *_, error, failed = checked_events(client.post(PATH, json=body))
    assert (error["type"], failed["response"]["status"]) == ("error", "failed")
    with (
        openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key="none") as sdk,
        pytest.raises(openai.APIError, match="forbidden"),
    ):
        list(sdk.responses.create(**body))


def test_reasoning_can_be_turned_off(ask):
    assert ask("No.", reasoning={"effort": "none"})[2].endswith("<think>\n\n</think>\n\n")


def test_logprobs_join_up_to_the_text(ask):
    response, events, _ = ask("Köln", include=["message.output_text.logprobs"], top_logprobs=2)
    entries = response["output"][0]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == "Köln".encode()
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    streamed = [s for event in events if "delta" in event for s in event["logprobs"]]
    assert [s["logprob"] for s in streamed] == [entry["logprob"] for entry in entries]


def test_fields_that_ask_for_nothing_change_nothing(ask):
    idle = {
        "store": True,
        "background": False,
        "truncation": "disabled",
        "user": "a",
        "previous_response_id": None,
        "tools": [],
        "tool_choice": "auto",
        "include": ["reasoning.encrypted_content"],
        "metadata": {"run": "7"},
        "reasoning": {"summary": "auto"},
        "text": {"format": {"type": "text"}, "verbosity": "low"},
    }
    response, _, prompt = ask("No.", input=ASK["content"], **idle)
    assert (prompt, response["metadata"]) == (ask("No.")[2], {"run": "7"})


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "nothing is stored"),
        ({"conversation": "conv_1"}, "conversation", "nothing is stored"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "item_reference"),
        ({"input": [{"id": "a"}]}, "input", "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [ASK | {"content": [{"type": "input_image"}]}]}, "input", "input_image"),
        ({"input": [{"role": "user"}]}, "input", "input[0].message.content"),
        ({"input": []}, "input", "no message"),
        ({"input": [ASK] * 4097}, "input", "4096"),
        ({"input": "a" * 600}, "input", "too long"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": TOOLS * 2}, "tools", "two functions"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tool_choice": WEATHER}, "tool_choice", "not in tools"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}}, "tool_choice", "not in"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text", "schema"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "regex", "format"),
        ({"metadata": {"a": "\ud800"}}, "metadata", "surrogate"),
        ({"tools": [WEATHER | {"parameters": {"\ud800": 1}}]}, "tools", "surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, param, words):
    error = error_of(client.post(PATH, content=json.dumps({"input": "a"} | fields)), 400)
    assert error["param"] == param
    assert words in error["message"]
