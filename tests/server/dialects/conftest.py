import pytest

from tests.chat.families import FAMILIES
from tests.support.chat import Script, chat_model, marked_tokenizer
from tests.support.http import talking_to


@pytest.fixture(scope="module")
def model():
    template, tags = FAMILIES["JSON in tags"]
    with chat_model(marked_tokenizer(template, added=tags)) as model:
        yield model


@pytest.fixture(scope="module")
def client(model):
    with talking_to(model) as client:
        yield client


@pytest.fixture
def script(model, monkeypatch):
    """Has the model write a text from now on, and gives the list that its prompts are put in."""
    submit_all, tokenizer = model.engine.submit_all, model.tokenizer

    def script(text):
        prompts = []

        def scripted(submissions, options, constraint, **shared):
            prompts.append(tokenizer.decode(submissions[0].prompt))
            lines = Script(tokenizer.encode(f"{text}<|im_end|>"), tokenizer.size, constraint)
            return submit_all(submissions, options, constraint=lines, **shared)

        monkeypatch.setattr(model.engine, "submit_all", scripted)
        return prompts

    return script
