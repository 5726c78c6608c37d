"""Mistakes in the use of `load`'s model, and what a fork does to it."""

import multiprocessing

import pytest
import torch
from pydantic import ValidationError

from inkstream import InkstreamError, load
from tests.support.models import tiny_model
from tests.support.serving import PATIENCE_SECONDS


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
