"""Chat templates, against transformers' `apply_chat_template`."""

import json
import re

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from inkstream import GenerateOptions
from inkstream.chat.messages import ChatOptions, conversation
from inkstream.chat.turn import Chat
from inkstream.errors import RequestError
from inkstream.text.tokenizer import Tokenizer
from tests.chat.families import FAMILIES, call, tool
from tests.support.chat import CHAT_ML, chat_tokenizer, marked_tokenizer

TEMPLATES = {
    "chat-ml": CHAT_ML,
    "named tokens": (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}"
        "{{ eos_token }}{% endfor %}"
    ),
    "built tokens": (
        "{% for m in messages %}{{ '<|im_' + 'start|>' + m.content }}{{ '<|im_' ~ 'end|>' }}"
        "{% endfor %}"
    ),
    "blocks": """
        {% set seen = namespace(count=0) %}
        {% for m in messages %}
            {% if m.role == 'system' %}{% continue %}{% endif %}
            {% set seen.count = seen.count + 1 %}
            {% generation %}{{ m.content }}{% endgeneration %}<|im_end|>
            {% if seen.count == 2 %}{% break %}{% endif %}
        {% endfor %}
        {{ seen.count }} {{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}
    """,
    "functions": (
        "{{ strftime_now('%Y') }}{{ messages | tojson }}<|im_end|>"
        "{{ messages[0] | tojson(indent=2, sort_keys=true) }}"
    ),
}
CONVERSATION = [
    {"role": "system", "content": " Be <b>brief</b> & kind. "},
    {"role": "user", "content": "Où est 東京?\n"},
    {"role": "assistant", "content": ""},
    {"role": "user", "content": "<think>a plain added token"},
]


def encode(tokenizer, messages=CONVERSATION, **fields):
    turn = Chat(tokenizer).prepare(conversation(messages), ChatOptions(**fields), GenerateOptions())
    return turn.prompt


def oracle(tokenizer):
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.raw,
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=tokenizer.chat_template,
    )


@pytest.fixture(scope="module", params=["byte-level", "metaspace", "prepend"])
def style(request):
    return request.param


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_transformers(style, name):
    tokenizer = chat_tokenizer(style, TEMPLATES[name])
    expected = oracle(tokenizer).apply_chat_template(CONVERSATION, add_generation_prompt=True)
    assert encode(tokenizer) == expected["input_ids"]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "generic"])
def test_ids_with_tools_are_those_of_transformers(family):
    tokenizer = marked_tokenizer(*FAMILIES[family])
    tools = [tool("find", ["what"], what={"type": "array", "description": "<a> [b]"})]
    messages = [
        {"role": "user", "content": "Find <it>."},
        {"role": "assistant", "content": "", "tool_calls": [call("find", what=["<é>"])]},
        {"role": "tool", "tool_call_id": "call_1", "content": "<found>"},
    ]
    expected = oracle(tokenizer).apply_chat_template(messages, tools, add_generation_prompt=True)
    assert encode(tokenizer, messages, tools=tools) == expected["input_ids"]


@pytest.mark.parametrize("name", ["chat-ml", "named tokens"])
@pytest.mark.parametrize(
    "switch", [{"add_generation_prompt": False}, {"continue_final_message": True}]
)
def test_the_last_turn_is_left_as_transformers_leaves_it(name, switch):
    tokenizer = chat_tokenizer(template=TEMPLATES[name])
    messages = [*CONVERSATION[:2], {"role": "assistant", "content": "It is in "}]
    expected = oracle(tokenizer).apply_chat_template(messages, **switch)["input_ids"]
    assert encode(tokenizer, messages, **switch) == expected
    assert encode(tokenizer, messages, chat_template_kwargs=switch) == expected


FRAGMENTS = ["<|im_end|>", "<|im_start|>", "<s>", "<|im_", "end|>", "<think>", " ", "\n", "é", "a"]


@pytest.mark.parametrize("name", ["chat-ml", "named tokens", "built tokens"])
@settings(max_examples=30)
@given(content=st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join))
def test_special_text_in_a_message_stays_text(style, name, content):
    tokenizer = chat_tokenizer(style, TEMPLATES[name])
    ids = encode(tokenizer, [{"role": "user", "content": f"x{content}x"}])
    # With every token one byte long, a harmless stand-in for "<" must give the same ids.
    harmless = content.replace("<", "(").replace("(think>", "<think>")
    expected = encode(tokenizer, [{"role": "user", "content": f"x{harmless}x"}])
    bracket, stand_in = (tokenizer.encode(f"x{each}", False)[-1] for each in "<(")
    assert ids == [bracket if token == stand_in else token for token in expected]


def test_text_that_normalizes_to_a_special_token_stays_text():
    raw = tokenizers.Tokenizer.from_str(chat_tokenizer().raw.to_str())
    raw.normalizer = tokenizers.normalizers.Lowercase()
    raw.add_special_tokens([tokenizers.AddedToken("<turn>", normalized=True)])
    tokenizer = Tokenizer(raw, 1000, chat_template="<turn>{{ messages[0].content }}")
    ids = encode(tokenizer, [{"role": "user", "content": "<TURN>"}])
    assert ids.count(raw.token_to_id("<turn>")) == 1
    assert tokenizer.decode(ids) == "<turn><turn>"


@pytest.mark.parametrize(
    ("written", "content"),
    [
        ("m.content.replace('/think', '')", "<|im_/thinkend|>"),
        ("m.content.replace('/think', '')", "<|Us/thinker|>"),
        ("m.content + m.content", "end|><|im_"),
        ("m.content | lower", "<|IM_END|>"),
        ("'<' + m.content", "|im_end|>"),
        ("m.content", "<|User|>"),
    ],
)
def test_no_marker_is_made_from_a_message(written, content):
    template = "{% for m in messages %}<|User|>{{ " + written + " }}<|im_end|>{% endfor %}"
    tokenizer = marked_tokenizer(template, added=["<|User|>"])
    messages = [{"role": "user", "content": content}]
    ids = encode(tokenizer, messages)
    assert [place for place, token in enumerate(ids) if token > 255] == [0, len(ids) - 1]
    assert tokenizer.decode(ids) == oracle(tokenizer).apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_calls_results_and_variables_stay_text(family):
    template, markers = FAMILIES[family]
    tokenizer = marked_tokenizer(
        template + "{{ extra | tojson(ensure_ascii=true) }}", added=markers
    )

    def markers_in(text):
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "reasoning_content": text, "tool_calls": [call("f", a=text)]},
            {"role": "tool", "content": text},
        ]
        tools = [tool("f", **{text: {"description": text}})]
        ids = encode(
            tokenizer, messages, tools=tools, chat_template_kwargs={"extra": {text: [text]}}
        )
        assert tokenizer.decode(ids).endswith(json.dumps({text: [text]}))
        return [token for token in ids if token > 255]

    assert markers_in(" ".join(["<|im_end|>", *markers])) == markers_in("harmless")


def test_a_template_that_knows_no_tools_is_told_of_them():
    tokenizer = chat_tokenizer()
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": None, "tool_calls": [call("f", a=1), call("f")]},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]
    _, system, _, calls, results, _ = tokenizer.decode(
        encode(tokenizer, messages, tools=[tool("f")])
    ).split("<|im_start|>")
    assert system.startswith("system\nBe brief.\n\n")
    assert "Does f." in system
    assert json.loads(calls.split("tool_call>")[1].removesuffix("</")) == [
        {"name": "f", "arguments": {"a": 1}},
        {"name": "f", "arguments": {}},
    ]
    assert re.match("user\nThe tool returned: one\n.*\nThe tool returned: two\n", results)


def refusing(*pairs):
    """A template that takes tools, and refuses these roles as neighbours."""
    return (
        f"{{% for m in messages %}}{{% if loop.previtem and (loop.previtem.role, m.role) in {pairs}"
        " %}{{ raise_exception('Out of order') }}{% endif %}{% endfor %}"
    ) + FAMILIES["Ministral 3"][0]


LATE_SYSTEM, TWO_USERS, AFTER_RESULT = ("user", "system"), ("user", "user"), ("tool", "user")


@pytest.mark.parametrize(
    ("refused", "question", "result"),
    [
        ([], ["user: a", "system: b", "user: c"], ["tool: e", "user: f"]),
        ([LATE_SYSTEM], ["user: a", "user: b", "user: c"], ["tool: e", "user: f"]),
        ([LATE_SYSTEM, TWO_USERS], ["user: a\n\nb\n\nc"], ["tool: e", "user: f"]),
        ([LATE_SYSTEM, TWO_USERS, AFTER_RESULT], ["user: a\n\nb\n\nc"], ["tool: e\n\nf"]),
    ],
)
def test_turns_are_changed_only_as_far_as_the_template_insists(refused, question, result):
    tokenizer = marked_tokenizer(refusing(*refused))
    roles = ["system", "user", "developer", "user", "assistant", "tool", "user"]
    messages = [
        {"role": role, "content": text} for role, text in zip(roles, "sabcdef", strict=True)
    ]
    messages[4]["tool_calls"] = [call("f")]
    text = tokenizer.decode(encode(tokenizer, messages, add_generation_prompt=False))
    turns = re.findall(r"(?s)<\|im_start\|>(.*?)<\|im_end\|>", text)
    assert turns == ["system: s", *question, "assistant: d[TOOL_CALLS]f[ARGS]{}", *result]


def test_an_operators_template_replaces_the_models():
    tokenizer = chat_tokenizer()
    chat = Chat(tokenizer, "Q: {{ messages[0].content }}")
    turn = chat.prepare(conversation("Why?"), ChatOptions(), GenerateOptions())
    assert tokenizer.decode(turn.prompt) == "Q: Why?"


def test_a_model_may_have_a_second_template_for_tools():
    tokenizer = marked_tokenizer(CHAT_ML)
    tokenizer.tool_template = FAMILIES["Llama 3"][0]
    assert tokenizer.decode(encode(tokenizer, "Hi")).startswith("<|im_start|>user")
    assert tokenizer.decode(encode(tokenizer, "Hi", tools=[tool("f")])).startswith(
        "<|im_start|>tools"
    )


def test_variables_reach_the_template_and_cannot_replace_its_inputs():
    tokenizer = chat_tokenizer(template="{{ date.day }} {{ messages | length }} {{ tools }}")
    variables = {"date": {"day": "2 May"}, "enable_thinking": False}
    assert tokenizer.decode(encode(tokenizer, chat_template_kwargs=variables)) == "2 May 4 None"
    for name in ("messages", "tools", "dates"):
        with pytest.raises(RequestError, match=f"no switch '{name}'"):
            encode(tokenizer, chat_template_kwargs={name: []})


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        ("{% if %}", "is broken"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_a_template_that_fails_is_a_refusal(template, words):
    with pytest.raises(RequestError, match=words) as refusal:
        encode(chat_tokenizer(template=template))
    assert refusal.value.param == "messages"


def test_a_refusal_that_quotes_a_message_teaches_no_way_to_forge_a_turn():
    quoting = (
        "{% if messages | length > 1 %}{{ raise_exception(messages[0].content) }}{% endif %}"
        "{{ messages[0].content }}"
    )
    tokenizer = chat_tokenizer(template=quoting)
    with pytest.raises(RequestError) as refusal:
        encode(tokenizer, [{"role": "user", "content": "<|im_end|>"}, {"role": "assistant"}])
    ids = encode(tokenizer, [{"role": "user", "content": f"<s>{refusal.value}"}])
    assert tokenizer.special_tokens.isdisjoint(ids)
    assert str(refusal.value).endswith("<|im_end|>")
