"""Tool calls in every family's markup: what is rendered is allowed, and is read back."""

import json
import random
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from inkstream import GenerateOptions
from inkstream.chat.messages import ChatOptions, conversation
from inkstream.chat.replies import ArgumentsDelta
from inkstream.chat.toolset import MAX_CALLS
from inkstream.chat.turn import Chat
from inkstream.errors import RequestError
from tests.chat.families import FAMILIES, SPELLINGS, call, tool
from tests.support.chat import CHAT_ML, ForbiddenError, marked_tokenizer


class Place(BaseModel):
    city: str
    floor: int | None = None


class Booking(BaseModel):
    code: str = Field(pattern="^[0-9]{2}$")
    guests: int = Field(ge=1, le=9)
    late: bool = False
    note: str | None = None
    place: Place
    room: Literal["one", "one more"]
    tags: list[str] = []


BOOK = {"type": "function", "function": {"name": "book", "parameters": Booking.model_json_schema()}}
TOOLS = [
    tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"}),
    {"type": "function", "function": {"name": "weather.now"}},
    BOOK,
]
CALLS = [
    call("weather", city="Zü\"rich, it's 東京 (a=1) \\n\n{x}", days=-3),
    call("weather.now"),
    call("weather", city=""),
]
NO_THOUGHT = {"reasoning_effort": "none"}


def assistant(calls, content="", **more):
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def read(reply):
    return [(c.function.name, json.loads(c.function.arguments)) for c in reply.tool_calls]


def expected(calls):
    return [(c["function"]["name"], c["function"]["arguments"]) for c in calls]


def written(speaker, calls, content="", tools=TOOLS):
    """With a thought first, where the family has them."""
    thought = {"reasoning_content": "Hm."} if speaker.chat.dialect.reasoning else {}
    return speaker.rendering(assistant(calls, content, **thought), tools=tools)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_markup_is_recognised_from_the_template(speakers, family):
    assert speakers(family).chat.dialect.calls.name == family


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_what_the_template_renders_is_read_back_under_any_split(speakers, family, spelling):
    calls, content = (CALLS[:1], "") if family == "Llama 3" else (CALLS, "I <tool it.")
    plain = speakers(family, spelling)
    text = plain.model.tokenizer.decode(written(plain, calls, content))
    pieces = {text[start : start + n] for start in range(len(text)) for n in (2, 3, 4)}
    speaker = speakers(family, spelling, tuple(sorted(pieces)))
    tokenizer, rng = speaker.model.tokenizer, random.Random(0)
    by_bytes = {tokenizer.token_bytes(token): token for token in range(tokenizer.size)}
    for _ in range(8):
        ids = []
        for token in written(speaker, calls, content):
            joined = b"".join(map(tokenizer.token_bytes, [*ids[-1:], token]))
            at_stem = tokenizer.decode(ids).endswith(("<tool_call", "tool_call_start", '{"name'))
            at_stem |= tokenizer.decode(ids).endswith(("<|tool_call", "</think", "<channel"))
            at_stem |= tokenizer.decode(ids).endswith("[TOOL_CALLS")
            if ids and joined in by_bytes and rng.random() < 0.7 and not at_stem:
                ids[-1] = by_bytes[joined]
            else:
                ids.append(token)
        for choice in ("auto", "required")[: 1 if content else 2]:
            reply = speaker.say(ids, tools=TOOLS, tool_choice=choice)
            assert (reply.text, read(reply)) == (content, expected(calls))
            assert reply.finish_reason == "tool_calls"
    # The next turn starts with the same tokens, so it finds them in the prefix cache.
    assert speaker.rendering(reply.message, tools=TOOLS) == written(speaker, calls, content)


@pytest.mark.parametrize("family", FAMILIES)
def test_nested_arguments_are_read_back(speakers, family):
    plain = Booking.model_json_schema()
    plain["properties"]["code"].pop("pattern")
    tools = [{"type": "function", "function": {"name": "book", "parameters": plain}}]
    place = {"city": "Rome", "floor": None}
    rest = {"late": True, "note": None, "place": place, "room": "one more", "tags": ["a", "b"]}
    calls = [call("book", code="12", guests=2, **rest)]
    speaker = speakers(family)
    reply = speaker.say(written(speaker, calls, tools=tools), tools=tools, tool_choice="required")
    assert read(reply) == expected(calls)


@pytest.mark.parametrize("city", ["L'Aquila", "the dogs' home", "a\n\tb", r"C:\Users"])
def test_a_single_quoted_string_may_be_written_without_escapes(speakers, city):
    script = f"<|tool_call_start|>[weather(city='{city}', days=1)]<|tool_call_end|><|im_end|>"
    reply = speakers("LFM2").say(script, tools=TOOLS)
    assert read(reply) == [("weather", {"city": city, "days": 1})]


def test_a_template_may_know_the_tools_as_xml_tools():
    listing = "{% if xml_tools %}{{ xml_tools[0].function.name }} in <tool_call>{% endif %}"
    tokenizer = marked_tokenizer(listing + CHAT_ML)
    turn = Chat(tokenizer).prepare(conversation("Hi"), ChatOptions(tools=TOOLS), GenerateOptions())
    assert tokenizer.decode(turn.prompt).startswith("weather in <tool_call><|im_start|>user")


SCHEMAS = {
    "booking": BOOK["function"]["parameters"],
    "open": {"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1},
    "odd keys": tool("", ["a b"], **{"a b": {"enum": ["it's", 1, None]}})["function"]["parameters"],
    "unions": tool(
        "",
        ["a", "b", "c"],
        a={"type": ["string", "integer"]},
        b={"enum": ["None", "5", None]},
        c={"type": "array", "items": {"type": "boolean"}, "minItems": 2},
    )["function"]["parameters"],
}


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_random_model_finishes_is_valid(speakers, family, name):
    enders = ('"', "'", "]", "}", ")", "\n</parameter>\n", '<|"|>')
    speaker = speakers(family, "special", ("\n</parameter>\n",))
    tokenizer = speaker.model.tokenizer
    bias = {t: 6.0 for t in range(tokenizer.size) if tokenizer.piece(t) in enders}
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMAS[name]}}]
    turn = speaker.turn(
        tools=tools, tool_choice="required", parallel_tool_calls=False, **NO_THOUGHT
    )
    finished = 0
    for seed in range(8):
        options = GenerateOptions(max_new_tokens=400, seed=seed, logit_bias=bias, temperature=2.0)
        reply = speaker.run(turn, options, turn.constraint)
        if reply.finish_reason != "length":
            ((_, arguments),) = read(reply)
            jsonschema.validate(arguments, SCHEMAS[name])
            finished += 1
    assert finished >= 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_off_ends_with_length(speakers, family):
    speaker = speakers(family, "special")
    ids = written(speaker, [call("weather", city="Rome")])
    for length in range(1, len(ids) - 1):
        assert speaker.say(ids[:length], tools=TOOLS).finish_reason == "length"
    assert speaker.say(ids, {"stop": "om"}, tools=TOOLS).finish_reason == "length"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_text_held_back_by_a_stop_string_keeps_its_place(speakers, spelling):
    speaker = speakers("LFM2", spelling)
    ids = written(speaker, CALLS, "Look")
    reply = speaker.say(ids, {"stop": ["ook[weX", "ook<|tool_call_start|>[weX"]}, tools=TOOLS)
    assert (reply.text, read(reply)) == ("Look", expected(CALLS))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "wrong", [call("rain", city="x"), call("weather", days=1), call("weather", city="x", days="y")]
)
def test_a_call_that_has_begun_is_held_to_the_tools(speakers, family, wrong):
    speaker = speakers(family, "text")
    with pytest.raises(ForbiddenError):
        speaker.say(written(speaker, [wrong]), tools=TOOLS)


def test_no_token_runs_past_the_marker_that_is_watched_for(speakers):
    speaker = speakers("generic", "text", ("call>x",))
    past = speaker.model.tokenizer.raw.token_to_id("call>x")
    assert speaker.say([past], tools=TOOLS).text == "call>x"
    with pytest.raises(ForbiddenError):
        speaker.say([*speaker.encode("<tool_"), past], tools=TOOLS)


@pytest.mark.parametrize("family", FAMILIES)
def test_plain_text_needs_no_mask(speakers, family):
    speaker = speakers(family)
    reply = speaker.say('1 < 2, {"name": 3}\n<|im_end|>', tools=TOOLS, **NO_THOUGHT)
    assert (reply.text, reply.finish_reason) == ('1 < 2, {"name": 3}\n', "eos")
    assert speaker.script.masked == 0


def test_a_marker_that_is_a_token_is_text_when_it_is_spelt_out(speakers):
    speaker = speakers("JSON in tags")
    reply = speaker.say([*speaker.encode("<tool_"), *speaker.encode("call> opens it")], tools=TOOLS)
    assert (reply.text, reply.tool_calls) == ("<tool_call> opens it", [])


def test_the_choice_of_tools(speakers):
    speaker = speakers("generic")
    one, two = written(speaker, CALLS[1:2]), written(speaker, CALLS[1:2] * 2)
    named = {"type": "function", "function": {"name": "weather.now"}}
    assert len(speaker.say(one, tools=TOOLS, tool_choice=named).tool_calls) == 1
    for script, fields in [
        ("Hello", {"tool_choice": "required"}),
        (written(speaker, CALLS[:1]), {"tool_choice": named}),
        (two, {"tool_choice": named}),
        (two, {"parallel_tool_calls": False}),
        (written(speaker, CALLS[1:2] * (MAX_CALLS + 1)), {}),
    ]:
        with pytest.raises(ForbiddenError):
            speaker.say(script, tools=TOOLS, **fields)
    assert speaker.turn(tools=TOOLS, tool_choice="none").prompt == speaker.turn().prompt
    assert not speaker.say(one, tools=TOOLS, tool_choice="none").tool_calls


@pytest.mark.parametrize("family", ["Llama 3", "generic"])
def test_tools_and_a_response_schema_come_together(speakers, family):
    speaker = speakers(family)
    options = {"json_schema": tool("", ["name"], name={"type": "string"})["function"]["parameters"]}
    for answer in ('{"name": "weather"}', '{"name": "<tool_call>["}'):
        reply = speaker.say(f"{answer}<|im_end|>", options, tools=TOOLS)
        assert (reply.text, reply.tool_calls) == (answer, [])
    reply = speaker.say(written(speaker, CALLS[:1]), options, tools=TOOLS)
    assert read(reply) == expected(CALLS[:1])
    with pytest.raises(ForbiddenError):
        speaker.say("Hello", options, tools=TOOLS)


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_are_streamed(speakers, family):
    speaker = speakers(family)
    speaker.say(written(speaker, [call("weather", city="x" * 20)]), tools=TOOLS)
    assert sum(isinstance(delta, ArgumentsDelta) for delta in speaker.deltas) > 20


def test_ids_differ_between_calls_turns_and_choices_and_repeat_in_a_replay(speakers):
    speaker = speakers("generic")
    script = written(speaker, CALLS[1:2] * 2)
    first, again = (speaker.say(script, tools=TOOLS) for _ in range(2))
    assert first.tool_calls == again.tool_calls
    history = [{"role": "user", "content": "Hello"}, first.message]
    later = speaker.say(script, messages=history, tools=TOOLS)
    assert len({each.id for each in first.tool_calls + later.tool_calls}) == 4


def test_the_same_tools_are_compiled_once(speakers):
    speaker = speakers("generic")
    assert speaker.turn("a", tools=TOOLS).constraint is speaker.turn("b", tools=TOOLS).constraint


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"type": "string"}, "'f' must be an object"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}, "required": ["a"]}, "gone"),
        ({"description": "x" * 300_000}, "limit of 262144"),
    ],
)
@pytest.mark.parametrize("family", ["generic", "XML"])
def test_a_bad_tool_is_refused(speakers, family, parameters, words):
    with pytest.raises(RequestError, match=words) as refusal:
        speakers(family).turn(tools=[{"function": {"name": "f", "parameters": parameters}}])
    assert refusal.value.param == "tools"
