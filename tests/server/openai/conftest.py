from contextlib import ExitStack

import openai
import pytest

from tests.support.chat import chat_model
from tests.support.serving import serving


def _connect(stack, model):
    url = stack.enter_context(serving(model))
    return stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0))


@pytest.fixture
def connect():
    """Serves a model, and gives OpenAI's own client for it."""
    with ExitStack() as stack:
        yield lambda model: _connect(stack, model)


@pytest.fixture(scope="module")
def model():
    with chat_model() as model:
        yield model


@pytest.fixture(scope="module")
def client(model):
    with ExitStack() as stack:
        yield _connect(stack, model)
