"""Tools and reasoning on /v1/chat/completions, through OpenAI's own client."""

import json

import pytest
from openai import BadRequestError
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.chat.families import FAMILIES
from tests.support.chat import Script, chat_model, marked_tokenizer

ASK = [{"role": "user", "content": "Is it warm?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
THOUGHT = "<think>\nTwo cities.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
TWO_CALLS = f"{THOUGHT}{CALL % 'Köln'}\n{CALL % 'Oslo'}"


@pytest.fixture(scope="module")
def model():
    template, tags = FAMILIES["JSON in tags"]
    with chat_model(marked_tokenizer(template, added=tags)) as model:
        yield model


@pytest.fixture
def ask(model, client, monkeypatch):
    """Has the model write `text`, and gives the answer, whole and streamed, and its prompt."""
    submit_all, tokenizer = model.engine.submit_all, model.tokenizer

    def ask(text, messages=ASK, **fields):
        prompts = []

        def scripted(submissions, options, constraint, **shared):
            prompts.append(tokenizer.decode(submissions[0].prompt))
            script = Script(tokenizer.encode(f"{text}<|im_end|>"), tokenizer.size, constraint)
            return submit_all(submissions, options, constraint=script, **shared)

        monkeypatch.setattr(model.engine, "submit_all", scripted)
        fields |= {"model": "any", "messages": messages, "seed": 1}
        whole, state = client.chat.completions.create(**fields), ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        assert summary(state.current_completion_snapshot) == summary(whole)
        return whole, prompts[0]

    return ask


def summary(answer):
    (choice,) = answer.choices
    message = choice.message
    calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return message.content or "", reasoning, calls, choice.finish_reason, choice.logprobs


def test_parallel_calls_follow_the_reasoning_and_go_back_into_the_history(ask):
    answer, prompt = ask(TWO_CALLS, tools=TOOLS)
    (choice,) = answer.choices
    message, calls = choice.message, choice.message.tool_calls
    assert '"weather"' in prompt
    assert (message.content, message.reasoning_content) == (None, "Two cities.")
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Köln", "Oslo"]
    assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)
    assert answer.usage.completion_tokens_details.reasoning_tokens >= len("Two cities.")

    results = [{"role": "tool", "tool_call_id": call.id, "content": "9 C"} for call in calls]
    answer, prompt = ask("No.", [*ASK, message, *results], tools=TOOLS)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("No.", "stop")
    assert TWO_CALLS in prompt
    assert prompt.count("tool: 9 C") == 2


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("No.", {"tool_choice": "required"}),
        ("No.", {"tool_choice": {"type": "function", "function": {"name": "weather"}}}),
    ],
    ids=["required", "named"],
)
def test_what_the_request_rules_out_cannot_be_written(ask, text, fields):
    with pytest.raises(BadRequestError, match="is forbidden"):
        ask(text, tools=TOOLS, **fields)


def test_parallel_calls_can_be_turned_off(ask):
    answer, _ = ask(TWO_CALLS, tools=TOOLS, parallel_tool_calls=False)
    assert len(answer.choices[0].message.tool_calls) == 1


def test_a_call_that_is_cut_off_ends_with_length(ask):
    answer, _ = ask(CALL % "Oslo", tools=TOOLS, max_tokens=48)
    assert answer.choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"reasoning_effort": "none"}, "assistant: <think>\n\n</think>\n\n"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
        ({"add_generation_prompt": False}, "warm?<|im_end|>"),
        ({"continue_final_message": True}, "warm?"),
    ],
    ids=lambda value: next(iter(value)),
)
def test_switches_shape_the_prompt(ask, fields, ending):
    assert ask("No.", extra_body=fields)[1].endswith(ending)


def test_logprobs_join_up_to_the_content(ask):
    (choice,) = ask(f"{THOUGHT}Köln is.", logprobs=True, top_logprobs=2, stop=" is")[0].choices
    entries = choice.logprobs.content
    assert "".join(entry.token for entry in entries) == choice.message.content == "Köln"
    assert b"".join(bytes(entry.bytes) for entry in entries) == "Köln".encode()
