import pytest
import torch

from tests.training.support import write_text


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that share such tiny tensors mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model"
