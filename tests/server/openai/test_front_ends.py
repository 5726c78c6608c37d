"""Bodies in the shapes that real front ends send, and OpenAI's schema in its details."""

import json

import httpx
import pytest

from tests.support.http import error_of
from tests.support.models import TINY

TEXT, CHAT = "completions", "chat/completions"
UNSUPPORTED = "unsupported_parameter"
HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = {TEXT: {"prompt": "Hello"}, CHAT: {"messages": HELLO}}

SILLY_TAVERN_SAMPLERS = json.loads("""{
    "max_new_tokens": 12, "temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "typical_p": 1,
    "typical": 1, "repetition_penalty": 1, "min_tokens": 0, "skew": 0, "add_bos_token": true,
    "smoothing_factor": 0, "smoothing_curve": 1, "dry_allowed_length": 2, "dry_multiplier": 0,
    "dry_base": 1.75, "dry_sequence_breakers": "[]", "dry_penalty_last_n": 0,
    "max_tokens_second": 0, "stopping_strings": ["Ann:"], "stop": ["Ann:"],
    "truncation_length": 8192, "ban_eos_token": false, "skip_special_tokens": true,
    "include_reasoning": true, "top_a": 0, "tfs": 1, "mirostat_mode": 0, "mirostat_tau": 5,
    "mirostat_eta": 0.1, "custom_token_bans": "", "banned_strings": [], "api_type": "vllm",
    "xtc_threshold": 0.1, "xtc_probability": 0, "nsigma": 0, "top_n_sigma": 0, "min_keep": 0,
    "n": 1, "ignore_eos": false, "spaces_between_special_tokens": true, "sampler_seed": 3
}""")
SILLY_TAVERN_WEB_UI = json.loads("""{
    "min_length": 0, "num_beams": 1, "length_penalty": 1, "early_stopping": false, "rep_pen": 1,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "rep_pen_range": 0, "repetition_penalty_range": 0,
    "encoder_repetition_penalty": 1, "penalty_alpha": 0, "temperature_last": true,
    "do_sample": true, "guidance_scale": 1, "negative_prompt": "", "repeat_penalty": 1,
    "repeat_last_n": 0, "n_predict": 12, "num_predict": 12, "mirostat": 0, "rep_pen_slope": 1,
    "sampler_priority": ["repetition_penalty", "dry", "temperature", "top_k", "top_p", "min_p"],
    "repetition_decay": 0, "speculative_ngram": false
}""")
OPEN_WEB_UI_SETTINGS = json.loads("""{
    "repeat_penalty": 1.0, "repeat_last_n": 64, "mirostat": 0, "mirostat_eta": 0.1, "tfs_z": 1.0,
    "num_ctx": 2048, "num_keep": 24, "use_mmap": true, "keep_alive": "5m", "top_k": 0.0,
    "stop": [], "messages": [{"role": "user", "content": "Hello", "id": "7f", "timestamp": 1}]
}""")
FRONT_ENDS = {
    "SillyTavern, text": (TEXT, SILLY_TAVERN_SAMPLERS),
    "SillyTavern, web UI": (TEXT, SILLY_TAVERN_SAMPLERS | SILLY_TAVERN_WEB_UI),
    "SillyTavern, generic": (TEXT, {"stop": [], "logit_bias": [], "best_of": 1, "n": 1.0}),
    "SillyTavern, chat": (CHAT, {"logit_bias": {}, "stop": "", "reasoning_effort": "auto"}),
    "Open WebUI": (CHAT, OPEN_WEB_UI_SETTINGS),
    "openai-agents": (CHAT, {"verbosity": "low"}),
    "Continue": (CHAT, {"prediction": {"type": "content", "content": "a"}, "tools": None}),
    "LiteLLM": (
        CHAT,
        {
            "messages": [HELLO[0] | {"cache_control": {"type": "ephemeral"}, "tool_calls": None}],
            "extra_body": {},
            "tools": [],
            "parallel_tool_calls": False,
            "user": "u",
        },
    ),
}


def post(client, route, **fields):
    return httpx.post(f"{client.base_url}{route}", json=PLAIN[route] | fields)


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_fields_that_ask_for_nothing_change_nothing(client, name):
    route, fields = FRONT_ENDS[name]
    plain, padded = (post(client, route, seed=3, max_tokens=12, **each) for each in ({}, fields))
    assert padded.status_code == 200, padded.text
    assert padded.json()["choices"] == plain.json()["choices"]


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"typical_p": 0.9}, "typical_p", UNSUPPORTED),
        ({"grammar": 'root ::= "a"'}, "grammar", UNSUPPORTED),
        ({"repeat_penalty": 1.2, "repeat_last_n": 64}, "repeat_last_n", UNSUPPORTED),
        (
            {"temperature": 0.7, "temperature_last": True},
            "temperature_last",
            UNSUPPORTED,
        ),
        (
            {"sampler_priority": ["top_k", "temperature"]},
            "sampler_priority",
            UNSUPPORTED,
        ),
        ({"flavour": 1}, "flavour", "unknown_parameter"),
        ({"prompt": "a" * 600}, "prompt", "context_length_exceeded"),
        ({"min_tokens": 9, "max_tokens": 3}, "min_tokens", None),
        ({"repeat_penalty": 1.2, "repetition_penalty": 1.3}, "repeat_penalty", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(client, fields, param, code):
    error = error_of(post(client, TEXT, **fields), 400)
    assert (error["param"], error["code"]) == (param, code)
    assert "did you mean" not in error["message"]


@pytest.mark.parametrize("route", PLAIN)
@pytest.mark.parametrize("limit", [-1, 4096.0, 2**70])
def test_max_tokens_is_a_ceiling(client, route, limit):
    fields = {"prompt": [1.0] * 500} if route == TEXT else {"messages": HELLO * 30}
    answer = post(client, route, max_tokens=limit, ignore_eos=True, **fields).json()
    assert answer["usage"]["total_tokens"] == TINY.max_positions
    assert answer["choices"][0]["finish_reason"] == "length"


def test_other_names_have_the_meaning_of_ours(client, model):
    ours = {"min_new_tokens": 9, "repetition_penalty": 3, "seed": 1}
    ours["logit_bias"] = {model.tokenizer.end_tokens[0]: 100}
    expected = model.generate("Hello", **ours)
    fields = {"min_tokens": 9, "repeat_penalty": 3, "logit_bias": ours["logit_bias"], "seed": 1}
    answer = post(client, TEXT, **fields, rep_pen_range=0, repeat_last_n=0).json()
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == (
        expected.text,
        10,
    )


@pytest.mark.parametrize("route", PLAIN)
def test_chunks_have_a_null_usage_until_the_last(client, route):
    text = post(
        client, route, max_tokens=3, stream=True, stream_options={"include_usage": True}
    ).text
    *chunks, last = (json.loads(event[6:]) for event in text.split("\n\n")[:-2])
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)


@pytest.mark.parametrize(("skip", "text"), [(True, ""), (False, "<s>")])
def test_offsets_count_special_tokens_where_the_text_has_them(client, model, skip, text):
    bias = {model.tokenizer.begin_token: 100}
    fields = {"logit_bias": bias, "max_tokens": 3, "logprobs": 0, "skip_special_tokens": skip}
    (choice,) = post(client, TEXT, **fields).json()["choices"]
    assert choice["text"] == 3 * text
    assert choice["logprobs"]["text_offset"] == [0, len(text), 2 * len(text)]
