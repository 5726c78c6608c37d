import pytest

from tests.support.chat import CHAT_ML
from tests.support.checkpoints import save_random


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A tiny model with a token for each byte, a chat template, and a context of 512."""
    folder = tmp_path_factory.mktemp("chat-model")
    save_random(folder, n_positions=512)
    (folder / "chat_template.jinja").write_text(CHAT_ML)
    return folder
