"""/v1/chat/completions through OpenAI's own client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from inkstream import load
from inkstream.backends.interface import PAGE_SIZE
from tests.support.chat import CHAT_ML, SPACE, chat_model, chat_tokenizer
from tests.support.models import TINY, tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello"}]
PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
ENDLESS = {"ignore_eos": True}


def ask(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def test_the_answer_continues_the_template(client, model):
    expected = model.generate(PROMPT, seed=2, max_new_tokens=9, logprobs=2)
    answer = ask(client, seed=2, max_completion_tokens=9, logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (answer.object, choice.finish_reason) == ("chat.completion", "length")
    for entry, token in zip(choice.logprobs.content, expected.tokens, strict=True):
        assert bytes(entry.bytes) == model.tokenizer.token_bytes(token.id)
        assert entry.logprob == token.logprob
        tops = [(each.token, each.logprob) for each in entry.top_logprobs]
        assert tops == [(each.text, each.logprob) for each in token.top_logprobs]


def test_a_stream_adds_up_to_the_whole_answer(client):
    fields = {"model": "", "messages": HELLO, "seed": 2, "n": 2, "max_tokens": 9, "logprobs": True}
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    for index, choice in enumerate(whole.choices):
        first = next(each.choices[0] for each in chunks if each.choices[0].index == index)
        assert first.delta.role == "assistant"
        streamed = joined.choices[index]
        assert streamed.message.content == choice.message.content
        assert (streamed.logprobs, streamed.finish_reason) == (choice.logprobs, "length")


def test_parts_roles_and_replayed_messages(client, model):
    reply = ask(client, max_tokens=3, seed=0).choices[0].message
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    replayed = reply.model_dump() | {"content": "Hi", "annotations": [], "parsed": {"a": 1}}
    messages = [{"role": "developer", "content": parts}, replayed]
    prompt = PROMPT.replace("user", "system") + "Hi<|im_end|>\n<|im_start|>assistant\n"
    answer = ask(client, messages, max_tokens=9, seed=1)
    expected = model.generate(prompt, max_new_tokens=9, seed=1)
    assert answer.choices[0].message.content == expected.text


@pytest.mark.parametrize("pieces", [["<|im_end|>"], ["<|im_", "end|>"]])
def test_a_message_cannot_end_its_own_turn(client, pieces):
    def prompt_tokens(texts):
        parts = [{"type": "text", "text": text} for text in texts]
        return ask(client, [{"role": "user", "content": parts}], max_tokens=0).usage.prompt_tokens

    assert prompt_tokens(pieces) == prompt_tokens([]) + len("<|im_end|>")


def test_with_no_limit_it_runs_to_the_end_of_the_context(client):
    assert ask(client, max_tokens=None, extra_body=ENDLESS).usage.total_tokens == TINY.max_positions


def test_with_no_limit_it_runs_to_the_end_of_a_small_cache(connect):
    def shrink(backend):
        backend.pages = 4
        return backend

    with chat_model(wrap=shrink) as model:
        assert ask(connect(model), extra_body=ENDLESS).usage.total_tokens == 4 * PAGE_SIZE + 1


@pytest.mark.parametrize("style", ["byte-level", "metaspace"])
def test_only_a_dummy_space_is_trimmed(connect, style):
    tokenizer = chat_tokenizer(style)
    space = tokenizer.raw.token_to_id(SPACE) or tokenizer.encode(" ")[0]
    fields = {"max_tokens": 3, "logit_bias": {str(space): 100}}
    with chat_model(tokenizer) as model:
        client = connect(model)
        whole = ask(client, **fields).choices[0].message.content
        deltas = [chunk.choices[0].delta for chunk in ask(client, stream=True, **fields)]
    assert whole == "".join(delta.content or "" for delta in deltas)
    assert whole == ("   " if style == "byte-level" else "  ")


def test_a_switch_reaches_the_template(connect):
    template = CHAT_ML + "{% if enable_thinking %}<think>{% endif %}"
    with chat_model(chat_tokenizer(template=template)) as model:
        client = connect(model)
        extras = [{"chat_template_kwargs": {"enable_thinking": on}} for on in (False, True)]
        off, on = (ask(client, max_tokens=0, extra_body=each).usage for each in extras)
    assert on.prompt_tokens == off.prompt_tokens + 1


def test_a_model_without_a_template_points_to_completions(connect):
    with tiny_model() as model, pytest.raises(openai.BadRequestError, match="/v1/completions"):
        ask(connect(model))


class Address(pydantic.BaseModel):
    country: str = pydantic.Field(pattern="^[A-Z]{2}$")


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=120)
    mood: Literal["calm", "cross"]
    home: Address | None


def test_parse_gives_a_pydantic_model(client):
    answer = client.chat.completions.parse(
        model="", messages=HELLO, response_format=Person, n=4, seed=0
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Person] * 4


def test_json_object(client, model):
    closing = {str(model.tokenizer.encode(each)[0]): 8 for each in '"}'}
    answer = ask(client, response_format={"type": "json_object"}, logit_bias=closing, seed=0)
    assert answer.choices[0].finish_reason == "stop"
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_a_real_model_answers_as_in_transformers(connect):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    oracle = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    expected = oracle.generate(**inputs, do_sample=False, max_new_tokens=12)[0].tolist()
    with load(SMOL, device="cpu", precision=32) as model:
        client = connect(model)
        answer = ask(client, messages, temperature=0, max_tokens=12)
        assert client.models.retrieve(SMOL).id == SMOL
    prompt_tokens = inputs["input_ids"].shape[1]
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (prompt_tokens, len(expected))
    text = tokenizer.decode(expected[prompt_tokens:], skip_special_tokens=True)
    assert answer.choices[0].message.content == text
