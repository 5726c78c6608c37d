"""/v1/completions and /v1/models through OpenAI's own client."""

import asyncio
import json
from dataclasses import replace

import anthropic
import httpx
import openai
import pytest
import torch

from inkstream_cli.benchmarking.measure import Target
from tests.support.chat import chat_model, chat_tokenizer
from tests.support.models import TINY, random_gpt

# The client marks its own method for completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

SCORE = {"model": "any", "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}


def test_the_answer_is_that_of_the_library(client, model):
    fields = {"seed": 3, "temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5}
    expected = model.generate("Hello", max_new_tokens=20, top_k=9, **fields)
    answer = client.completions.create(
        model="any", prompt="Hello", max_tokens=20, extra_body={"top_k": 9}, **fields
    )
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (expected.text, "length", None)
    assert (answer.object, answer.model) == ("text_completion", "tiny")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 20, 25)


def test_the_end_token_finishes_with_stop(client, model):
    bias = {str(model.tokenizer.end_tokens[0]): 100}
    (choice,) = client.completions.create(model="", prompt="Hi", logit_bias=bias).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_batch_has_n_choices_for_each_prompt_in_order(client, model, as_ids):
    texts = ["One", "Another"]
    prompts = [model.tokenizer.encode(text) for text in texts] if as_ids else texts
    fields = {"model": "", "seed": 1, "extra_body": {"ignore_eos": True}}
    answer = client.completions.create(prompt=prompts, n=3, **fields)
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert len({choice.text for choice in answer.choices}) == 6
    alone = [client.completions.create(prompt=each, **fields).choices[0].text for each in prompts]
    assert [choice.text for choice in answer.choices[::3]] == alone
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (10, 6 * 16)


def test_a_drawn_seed_replays_its_choice(client):
    for choice in client.completions.create(model="", prompt="Hi", n=3).choices:
        replay = client.completions.create(model="", prompt="Hi", seed=choice.seed)
        assert replay.choices[0].text == choice.text


def test_the_largest_request_is_served(client):
    answer = client.completions.create(model="", prompt=["a"] * 16, n=16, max_tokens=1)
    assert len(answer.choices) == 256


@pytest.mark.parametrize("max_tokens", [0, 30])
def test_a_stream_adds_up_to_the_whole_answer(client, max_tokens):
    fields = {"model": "", "prompt": ["Où?", "b"], "n": 2, "seed": 5, "max_tokens": max_tokens}
    fields |= {"echo": True, "logprobs": 2, "stop": ["zz", "e"]}
    whole = client.completions.create(**fields)
    *chunks, last = client.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts if part is not parts[-1]] == [None] * (
            len(parts) - 1
        )
        assert parts[-1].finish_reason == choice.finish_reason
        for name, values in choice.logprobs:
            assert [each for part in parts for each in getattr(part.logprobs, name)] == values


def test_a_stream_has_no_usage_unless_asked_and_ends_with_done(client):
    body = {"prompt": "Hi", "stream": True, "max_tokens": 2, "ignore_eos": True}
    text = httpx.post(f"{client.base_url}completions", json=body).text
    *chunks, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    assert done == "[DONE]"
    assert ["usage" in json.loads(chunk) for chunk in chunks] == [False] * 3


def test_a_stream_that_fails_raises(client):
    # Each token may appear once, so the vocabulary runs out.
    extras = {"no_repeat_ngram_size": 1, "ignore_eos": True}
    stream = client.completions.create(
        model="", prompt="a", max_tokens=400, stream=True, extra_body=extras
    )
    with pytest.raises(openai.APIError, match="leaves no token"):
        list(stream)


def test_the_benchmark_client_is_served(client):
    reply = asyncio.run(Target(str(client.base_url), "openai", "any").complete([1, 2, 3], 4))
    assert b'"completion_tokens":4' in b"".join(chunk for _, chunk in reply.chunks)


def test_scores_are_those_of_the_plain_model(client, model):
    module = random_gpt(replace(TINY, vocab_size=model.tokenizer.size))
    prompts = [[(7 * place) % 256 for place in range(length)] for length in (1, 2, 511)]
    choices = client.completions.create(prompt=prompts, **SCORE).choices
    for ids, choice in zip(prompts, choices, strict=True):
        with torch.no_grad():
            expected = module(torch.tensor([ids]))[0].log_softmax(-1)
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (scores[0], tops[0]) == (None, None)
        forced = expected[range(len(ids) - 1), ids[1:]].tolist()
        assert scores[1:] == pytest.approx([*forced, expected[-1].max().item()], abs=0.02)
        best = [max(top.values()) for top in tops[1:]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=0.02)


def test_a_greedy_continuation_scores_as_exactly_the_top_logprob(client, model):
    greedy = model.generate([1, 2], max_new_tokens=20, temperature=0, ignore_eos=True)
    ids = [1, 2, *(token.id for token in greedy.tokens)]
    scored = client.completions.create(prompt=[ids], **SCORE).choices[0].logprobs
    assert scored.token_logprobs[2:] == [max(top.values()) for top in scored.top_logprobs[2:]]


def test_the_last_entry_is_there_even_for_the_end_token(client, model):
    bias = {str(model.tokenizer.end_tokens[0]): 100}
    (choice,) = client.completions.create(prompt="abc", logit_bias=bias, **SCORE).choices
    assert (choice.text, choice.logprobs.tokens) == ("abc", ["a", "b", "c", "<|im_end|>"])


def test_no_tokens_scores_without_generating(client):
    answer = client.completions.create(prompt="aéb", **SCORE | {"max_tokens": 0})
    (choice,) = answer.choices
    assert (choice.text, answer.usage.completion_tokens) == ("aéb", 0)
    assert choice.logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2]


def test_tokens_that_print_alike_have_distinct_keys(connect):
    with chat_model(chat_tokenizer("metaspace")) as model:  # spells each letter in two ways
        fields = SCORE | {"logprobs": 20, "max_tokens": 300, "temperature": 2, "seed": 0}
        answer = connect(model).completions.create(
            prompt="ba", **fields, extra_body={"ignore_eos": True}
        )
    scored = answer.choices[0].logprobs
    assert scored.text_offset[:4] == [0, 0, 1, 2]  # the tokenizer's own space is not in the text
    tops = scored.top_logprobs[1:]
    assert {len(top) for top in tops} == {20, 21}
    assert any(name.startswith("token_id:") for top in tops for name in top)
    own = [top[name] for name, top in zip(scored.tokens[1:], tops, strict=True)]
    assert own == scored.token_logprobs[1:]


def test_models(client):
    assert [each.id for each in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.models.retrieve("another/model")


def test_anthropics_client_reads_the_models_too(client):
    url = str(client.base_url).removesuffix("/v1/")
    with anthropic.Anthropic(base_url=url, api_key="none") as other:
        (listed,) = other.models.list()
    assert type(listed).model_validate(listed.to_dict()).display_name == "tiny"
