"""An agent's loop on the models that have a state, from files on disk to OpenAI's own client."""

import json

import pytest

from inkstream import load
from tests.chat.families import FAMILIES, tool
from tests.support import families
from tests.support.chat import marked_tokenizer
from tests.support.checkpoints import save_random

TOOLS = [tool("weather", ["city"], city={"enum": ["Oslo", "Rome"]})]


@pytest.mark.parametrize(("kind", "markup"), [("lfm2", "LFM2"), ("qwen3_5_text", "XML")])
def test_a_tools_result_resumes_from_the_cache_and_changes_no_bit(tmp_path, connect, kind, markup):
    template, markers = FAMILIES[markup]
    tokenizer = marked_tokenizer(template, special=markers)
    sizes = {"vocab_size": tokenizer.size, "eos_token_id": tokenizer.end_tokens[0]}
    save_random(tmp_path, kind, max_position_embeddings=1024, **sizes, **families.FAMILIES[kind])
    tokenizer.raw.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "Is it warm?"}]

    def ask(model, **fields):
        fields |= {"seed": 1, "parallel_tool_calls": False, "extra_body": {"reasoning_budget": 9}}
        chat = connect(model).chat.completions
        return chat.create(model="any", messages=messages, tools=TOOLS, **fields)

    with load(tmp_path) as warm, load(tmp_path) as cold:
        first = ask(warm, tool_choice="required")
        message = first.choices[0].message
        (call,) = message.tool_calls
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Rome")
        assert bool(getattr(message, "reasoning_content", None)) == (markup == "XML")
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "snow"}]
        resumed, fresh = (ask(model, max_tokens=30, logprobs=True) for model in (warm, cold))
    assert resumed.choices == fresh.choices
    assert resumed.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 24
