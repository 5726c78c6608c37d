"""Messages and options as clients really send them."""

import pytest
from pydantic import ValidationError

from inkstream.chat.messages import ChatOptions, conversation
from inkstream.errors import RequestError
from tests.chat.families import call, tool


def test_a_replayed_message_loses_its_bookkeeping():
    replayed = {
        "role": "assistant",
        "content": [
            {"type": "text", "text": "a", "cache_control": {}},
            {"type": "text", "text": "b"},
        ],
        "reasoning": "So.",
        "tool_calls": [call("f", a="é") | {"index": 0}],
        **dict.fromkeys(["refusal", "audio", "function_call"]),
        "id": "17",
        "images": [],
    }
    (message,) = conversation([replayed])
    assert (message.text, message.reasoning_content) == ("ab", "So.")
    assert message.tool_calls[0].function.arguments == '{"a": "é"}'


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "'image_url'"),
        ({"role": "user", "content": "a", "images": ["x"]}, "images is not supported"),
        ({"role": "tool"}, "tool message with no content"),
        ({"role": "user", "content": "a", "tool_calls": [call("f")]}, "user message with tool_"),
        ({"role": "user", "content": 3}, "text or a list of text parts"),
    ],
)
def test_a_message_that_cannot_be_honoured_is_refused(message, words):
    with pytest.raises(ValidationError, match=words):
        conversation([message])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"tools": [tool("f"), tool("f")]}, "two functions named 'f'"),
        ({"tools": [tool('a"b')]}, "name"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [tool("f")], "tool_choice": {"function": {"name": "g"}}}, "names 'g'"),
        ({"tool_choise": "auto"}, "tool_choise"),
    ],
)
def test_bad_options_are_refused(fields, words):
    with pytest.raises(ValidationError, match=words):
        ChatOptions(**fields)


@pytest.mark.parametrize("arguments", ['{"a": ', "[]", "[" * 5000, '{"a": "\\ud800"}'])
def test_replayed_arguments_must_be_a_json_object(speakers, arguments):
    broken = {"function": {"name": "f", "arguments": arguments}}
    with pytest.raises(RequestError, match="call of 'f' whose arguments are not a JSON object"):
        speakers("generic").turn([{"role": "assistant", "tool_calls": [broken]}])


def test_a_turn_cannot_be_both_continued_and_opened(speakers):
    with pytest.raises(RequestError, match="cannot both be true"):
        speakers("generic").turn(continue_final_message=True, add_generation_prompt=True)
