"""Mistakes in the use of `load`'s model, and what a fork does to it."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError

from inkstream import InkstreamError, language_model, load
from tests.support.models import tiny_model
from tests.support.serving import PATIENCE_SECONDS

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
