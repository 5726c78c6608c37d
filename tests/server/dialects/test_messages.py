"""/v1/messages, on a model that writes what the test tells it to."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, MessageTokensCount, ModelInfo

from tests.support.dialects import CALL, CITY, THOUGHT, TWO_CALLS, checked_answer, checked_events

PATH = "/v1/messages"
ASK = {"role": "user", "content": "Is it warm?"}
TOOLS = [{"name": "weather", "input_schema": CITY}]
THINK = {"type": "enabled", "budget_tokens": 1024}
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {}}


@pytest.fixture
def ask(client, script):
    """Gives the message and its prompt, once its stream has added up to it."""

    def ask(text, /, **fields):
        prompts, body = script(text), {"messages": [ASK], "max_tokens": 400, "seed": 1} | fields
        whole = checked_answer(client.post(PATH, json=body))
        events = checked_events(client.post(f"{PATH}?beta=true", json=body | {"stream": True}))
        start, *middle, end, stop = events
        assert (start["type"], stop["type"]) == ("message_start", "message_stop")
        assert added_up(middle) == whole["content"]
        assert end["delta"].items() <= whole.items()
        assert prompt_tokens(end) == prompt_tokens(whole) == prompt_tokens(start["message"])
        assert end["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
        return whole, prompts[0]

    return ask


@pytest.fixture
def sdk(client):
    with anthropic.Anthropic(base_url=str(client.base_url), api_key="none") as sdk:
        yield sdk


def prompt_tokens(message):
    return message["usage"]["input_tokens"] + message["usage"].get("cache_read_input_tokens", 0)


def added_up(events):
    blocks, block = [], None
    for event in events:
        assert event["index"] == len(blocks)
        if event["type"] == "content_block_start":
            assert block is None
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            (key,) = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
        else:
            if block["type"] == "tool_use":
                block["input"] = json.loads(block.pop("partial_json"))
            blocks.append(block)
            block = None
    assert block is None
    return blocks


def message_of(response, status=400, kind="invalid_request_error"):
    assert response.status_code == status, response.text
    error = ErrorResponse.model_validate_json(response.content, strict=True).error
    assert error.type == kind
    return error.message


@pytest.mark.parametrize("eager", [False, True])
def test_content_blocks_go_back_into_the_messages(ask, eager):
    fields = {"tools": [TOOLS[0] | {"eager_input_streaming": eager}], "thinking": THINK}
    message, _ = ask(TWO_CALLS, **fields)
    thought, text, first, second = message["content"]
    assert (thought["thinking"], text["text"]) == ("Two cities.", "Wait.")
    assert [first["input"], second["input"]] == [{"city": "Köln"}, {"city": "Oslo"}]
    assert (message["stop_reason"], bool(thought["signature"])) == ("tool_use", True)

    failed = {"content": [{"type": "text", "text": "no data"}], "is_error": True}
    results = [
        {"type": "tool_result", "tool_use_id": first["id"], "content": "9 C"},
        {"type": "tool_result", "tool_use_id": second["id"], **failed},
        {"type": "text", "text": "Well?"},
    ]
    history = [ASK, message, {"role": "user", "content": results}]
    message, prompt = ask("No.", messages=history, **fields)
    turns = [f"assistant: {TWO_CALLS}", "tool: 9 C", "tool: Error: no data", "user: Well?"]
    assert "<|im_end|><|im_start|>".join(turns) in prompt
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)


def test_a_call_that_is_cut_off_is_left_out_wherever_the_cut_falls(ask, model):
    text = f"{CALL % 'A'}\n{CALL % 'B'}"
    for limit in range(1, len(model.tokenizer.encode(text)), 7):
        message, _ = ask(text, tools=TOOLS, max_tokens=limit)
        calls = [block["input"] for block in message["content"] if block["type"] == "tool_use"]
        assert message["stop_reason"] == "max_tokens"
        assert calls in ([], [{"city": "A"}])
    assert calls
    message, _ = ask(CALL % "Oslo", tools=TOOLS, stop_sequences=["lo"])
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")


def test_an_eager_call_streams_in_pieces_and_never_stops_if_it_is_cut_off(client, script):
    script(CALL % "Oslo")
    tools = [TOOLS[0] | {"eager_input_streaming": True}]
    body = {"messages": [ASK], "tools": tools, "max_tokens": 46, "stream": True}
    kinds = [event["type"] for event in checked_events(client.post(PATH, json=body))]
    assert kinds.count("content_block_delta") > 1
    assert "content_block_stop" not in kinds


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_tool_can_be_required(ask, script, sdk, choice):
    fields = {"tools": TOOLS, "tool_choice": choice | {"disable_parallel_tool_use": True}}
    assert len(ask(f"{CALL % 'A'}\n{CALL % 'B'}", **fields)[0]["content"]) == 1
    script("No.")
    events = sdk.messages.create(model="any", max_tokens=9, messages=[ASK], stream=True, **fields)
    with pytest.raises(anthropic.APIStatusError, match="forbidden"):
        list(events)


@pytest.mark.parametrize(
    ("stops", "text", "matched"),
    [
        (["three", "two"], "one ", "two"),
        (["wo", "two", "o t"], "one ", "two"),
        (["e<|im_end|>", "four"], "one two thre", "e<|im_end|>"),
        (["four"], "one two three", None),
    ],
)
def test_the_stop_sequence_that_matched_is_reported(ask, stops, text, matched):
    message, _ = ask("one two three", stop_sequences=stops)
    assert (message["content"][0]["text"], message["stop_sequence"]) == (text, matched)
    assert message["stop_reason"] == ("stop_sequence" if matched else "end_turn")


def test_a_final_assistant_message_is_continued(ask):
    message, prompt = ask(" is.", messages=[ASK, {"role": "assistant", "content": "It"}])
    assert prompt.endswith("assistant: It")
    assert message["content"] == [{"type": "text", "text": " is."}]


def test_thinking_is_off_until_it_is_asked_for(ask):
    assert ask("No.")[1].endswith("<think>\n\n</think>\n\n")
    message, prompt = ask(f"{THOUGHT}No.", thinking={"type": "adaptive", "display": "omitted"})
    assert prompt.endswith("assistant: ")
    assert message["content"] == [{"type": "text", "text": "No."}]
    assert message["usage"]["output_tokens_details"]["thinking_tokens"] >= len("Two cities.")


def test_thinking_ends_at_its_budget(client, model):
    bias = {model.tokenizer.raw.token_to_id("<think>"): 100}
    body = {"messages": [ASK], "max_tokens": 12, "logit_bias": bias}
    answer = client.post(PATH, json=body | {"thinking": THINK | {"budget_tokens": 5}}).json()
    assert [block["type"] for block in answer["content"]] == ["thinking", "text"]
    assert answer["usage"]["output_tokens_details"]["thinking_tokens"] in (6, 7)  # with its end


def test_fields_that_ask_for_nothing_change_nothing(ask):
    idle = {
        "system": [{"type": "text", "text": "Be brief.", **CACHED}],
        "messages": [ASK | {"content": [{"type": "text", "text": ASK["content"], **CACHED}]}],
        "tools": [TOOLS[0] | CACHED | {"type": "custom", "strict": True}],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "a"},
        "stop_sequences": [],
        "service_tier": "auto",
        **CACHED,
    }
    assert ask("No.", **idle)[1] == ask("No.", system="Be brief.", tools=TOOLS)[1]


def test_tokens_are_counted_as_they_are_used_and_beyond_the_context(ask, client, sdk):
    fields = {"messages": [ASK], "system": "Be brief.", "tools": TOOLS, "thinking": THINK}
    counted = sdk.beta.messages.count_tokens(model="any", **fields).input_tokens
    assert counted == prompt_tokens(ask("No.", **fields)[0])
    response = client.post(
        f"{PATH}/count_tokens", json=fields | {"system": "Be brief." + "." * 600}
    )
    assert MessageTokensCount.model_validate(response.json()).input_tokens == counted + 600


def test_the_tool_runner_of_the_sdk_does_without_a_thread(script, sdk):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        prompts.append(script("No."))
        return f"9 C in {city}"

    prompts = [script(CALL % "Oslo")]
    runner = sdk.beta.messages.tool_runner(
        model="a", max_tokens=99, messages=[ASK], tools=[weather]
    )
    assert runner.until_done().content[0].text == "No."
    assert "tool: 9 C in Oslo" in prompts[1][0]


def test_the_sdk_lists_the_model(sdk):
    assert [ModelInfo.model_validate(model.to_dict()).id for model in sdk.models.list()] == ["tiny"]


def said(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (said(IMAGE), "'image'"),
        (said({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "'image'"),
        (said({"type": "tool_result", "tool_use_id": "a"}, role="assistant"), "tool_result"),
        (said({"type": "text"}), "messages[0].content[0]"),
        (said({"type": "text", "text": "\ud800"}), "surrogate"),
        ({"system": [{"type": "document"}]}, "'document'"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "web_search_20250305"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"logprobs": 1}, "logprobs"),
        ({"max_token": 1}, "did you mean 'max_tokens'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(client, path, fields, words):
    assert words in message_of(client.post(path, content=json.dumps({"messages": [ASK]} | fields)))


def test_errors_before_the_route_have_the_same_shape(client):
    assert "JSON" in message_of(client.post(PATH, content="{"))
    assert PATH in message_of(client.post(f"{PATH}/batches", json={}), 404, "not_found_error")
