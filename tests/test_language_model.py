"""`load`'s model: chat, mistakes in its use, and what a fork does to it."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError

from inkstream import InkstreamError, language_model, load
from inkstream.language_model import ModelCard
from tests.support.chat import CHAT_ML, Script, chat_model, marked_tokenizer
from tests.support.models import tiny_model
from tests.support.serving import PATIENCE_SECONDS, wait_until

FOLDER = Path(__file__).parent / "checkpoints/native_version_1/model"


@pytest.fixture
def model():
    with tiny_model(device="cpu", threads=2) as model:
        yield model


@pytest.mark.parametrize("prompt", [None, b"hi", torch.tensor([1, 2])], ids=repr)
def test_a_prompt_of_another_type_is_refused(model, prompt):
    with pytest.raises(InkstreamError, match="text or a list of token ids"):
        model.generate(prompt)


def test_a_stream_checks_its_options_before_it_is_read(model):
    with pytest.raises(ValidationError, match="temperature"):
        model.stream("hi", temperature=-1)


def test_a_negative_queue_is_refused():
    with pytest.raises(InkstreamError, match="max_queue"):
        load(max_queue=-1)


def test_a_chat_template_comes_from_a_file_as_windows_saves_it(tmp_path):
    file = tmp_path / "chat.jinja"
    file.write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n")
    with load(FOLDER, precision=32, chat_template=file) as model:
        assert model.chat_format is model.chat_format
        assert model.tokenizer.chat_template == "{{ messages[0].content }}\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"\xff\xfe{", "utf-8"), (b"{% if %}", "broken"), (b"\n", "empty")],
)
def test_a_bad_chat_template_stops_the_load_early(tmp_path, monkeypatch, content, cause):
    file = tmp_path / "chat.jinja"
    if content is not None:
        file.write_bytes(content)
    monkeypatch.delattr(language_model, "create_backend")
    with pytest.raises(InkstreamError, match=rf"^[^\n]*chat\.jinja: [^\n]*{cause}[^\n]*$"):
        load(FOLDER, chat_template=file)


def test_chat_runs_to_the_end_of_the_turn_with_the_models_defaults():
    with chat_model(device="cpu", threads=2) as model:
        model.card = ModelCard(chat_defaults={"temperature": 0})
        reply = model.chat("Hi", ignore_eos=True)
        prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        ids = model.tokenizer.encode(prompt)
        rest = {"max_new_tokens": model.context - len(ids), "ignore_eos": True}
        assert reply.text == model.generate(ids, temperature=0, **rest).text
        assert reply.text != model.chat("Hi", ignore_eos=True, temperature=9, seed=1).text
        with pytest.raises(InkstreamError, match="needs a limit"):
            model.stream_chat("Hi", overflow="slide")
        with pytest.raises(ValidationError, match="temprature"):
            model.stream_chat("Hi", temprature=1)


def test_the_chunks_of_a_chat_join_up_to_its_reply(monkeypatch):
    template = CHAT_ML + "{% if not messages %}<think></think>{% endif %}"
    tokenizer = marked_tokenizer(
        template, added=["<think>", "</think>", "<tool_call>", "</tool_call>"]
    )
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    script = tokenizer.encode(f"<think>Hm.</think>Né!\n{call}<|im_end|>")
    with chat_model(tokenizer, device="cpu", threads=2) as model:
        submit = model.engine.submit

        def scripted(prompt, options, on_token, constraint, **shared):
            forced = Script(script, tokenizer.size, constraint)
            return submit(prompt[-4:], options, on_token, constraint=forced, **shared)

        monkeypatch.setattr(model.engine, "submit", scripted)
        tools = [{"type": "function", "function": {"name": "now"}}]
        chunks = list(model.stream_chat("Hi", tools, seed=1))
        reply = model.chat("Hi", tools, seed=1)
    assert "".join(chunk.text for chunk in chunks) == reply.text == "Né!"
    assert "".join(chunk.reasoning for chunk in chunks) == reply.reasoning == "Hm."
    assert [call for chunk in chunks for call in chunk.tool_calls] == reply.tool_calls
    assert [call.function.name for call in reply.tool_calls] == ["now"]
    assert [chunk.reply for chunk in chunks] == [None] * (len(chunks) - 1) + [reply]


def test_leaving_a_chat_stream_ends_its_work():
    with chat_model(device="cpu", threads=2) as model:
        chunks = model.stream_chat("Hi", max_new_tokens=10**9, overflow="slide", ignore_eos=True)
        next(chunks)
        chunks.close()
        wait_until(lambda: model.engine.stats().running == 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_does_not_keep_the_model_open(model):
    context = multiprocessing.get_context("fork")
    refused, released = context.Event(), context.Event()

    def child():
        with pytest.raises(InkstreamError, match="fork"):
            model.generate([1])
        refused.set()
        released.wait(PATIENCE_SECONDS)

    process = context.Process(target=child)
    process.start()
    try:
        assert refused.wait(PATIENCE_SECONDS)
        model.close()
        assert process.is_alive()
    finally:
        released.set()
        process.join()
