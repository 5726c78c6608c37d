import pytest
from tests.training.support import write_text


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model"
