"""Chat templates, against transformers' `apply_chat_template`."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from inkstream.chat.template import ChatTemplate
from inkstream.errors import RequestError
from inkstream.text.tokenizer import Tokenizer
from tests.support.chat import CHAT_ML, chat_tokenizer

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


@pytest.fixture(scope="module", params=["byte-level", "metaspace", "prepend"])
def style(request):
    return request.param


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_transformers(style, name):
    tokenizer = chat_tokenizer(style, TEMPLATES[name])
    oracle = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.raw,
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=TEMPLATES[name],
    )
    expected = oracle.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    assert ChatTemplate(tokenizer).encode(CONVERSATION) == expected


FRAGMENTS = ["<|im_end|>", "<|im_start|>", "<s>", "<|im_", "end|>", "<think>", " ", "\n", "é", "a"]


@pytest.mark.parametrize("name", ["chat-ml", "named tokens", "built tokens"])
@given(content=st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join))
def test_special_text_in_a_message_stays_text(style, name, content):
    tokenizer = chat_tokenizer(style, TEMPLATES[name])
    template = ChatTemplate(tokenizer)
    ids = template.encode([{"role": "user", "content": f"x{content}x"}])
    # With every token one byte long, a harmless stand-in for "<" must give the same ids.
    harmless = content.replace("<", "(").replace("(think>", "<think>")
    expected = template.encode([{"role": "user", "content": f"x{harmless}x"}])
    bracket, stand_in = (tokenizer.encode(f"x{each}", False)[-1] for each in "<(")
    assert ids == [bracket if token == stand_in else token for token in expected]


def test_text_that_normalizes_to_a_special_token_stays_text():
    raw = tokenizers.Tokenizer.from_str(chat_tokenizer().raw.to_str())
    raw.normalizer = tokenizers.normalizers.Lowercase()
    raw.add_special_tokens([tokenizers.AddedToken("<turn>", normalized=True)])
    tokenizer = Tokenizer(raw, 1000, chat_template="<turn>{{ messages[0].content }}")
    ids = ChatTemplate(tokenizer).encode([{"role": "user", "content": "<TURN>"}])
    assert ids.count(raw.token_to_id("<turn>")) == 1
    assert tokenizer.decode(ids) == "<turn><turn>"


def test_only_sentencepiece_adds_a_space(style):
    assert ChatTemplate(chat_tokenizer(style)).adds_space == (style != "byte-level")


def test_switches_reach_the_template_and_cannot_replace_its_inputs():
    tokenizer = chat_tokenizer(template="{{ enable_thinking }} {{ messages | length }}")
    ids = ChatTemplate(tokenizer).encode(CONVERSATION, {"enable_thinking": False, "messages": True})
    assert tokenizer.decode(ids) == "False 4"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template.*/v1/completions"),
        ("{% if %}", "is broken"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_a_template_that_fails_is_a_refusal(template, words):
    with pytest.raises(RequestError, match=words) as refusal:
        ChatTemplate(chat_tokenizer(template=template)).encode(CONVERSATION)
    assert refusal.value.param == "messages"


def test_a_refusal_that_quotes_a_message_teaches_no_way_to_forge_a_turn():
    quoting = (
        "{% if messages | length > 1 %}{{ raise_exception(messages[0].content) }}{% endif %}"
        "{{ messages[0].content }}"
    )
    tokenizer = chat_tokenizer(template=quoting)
    template = ChatTemplate(tokenizer)
    with pytest.raises(RequestError) as refusal:
        template.encode([{"role": "user", "content": "<|im_end|>"}] * 2)
    ids = template.encode([{"role": "user", "content": f"<s>{refusal.value}"}])
    assert tokenizer.special_tokens.isdisjoint(ids)
    assert "im_end" not in tokenizer.decode(ids)
