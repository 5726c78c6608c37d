import os
import tempfile

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # torch's spinning threads would starve others

import pytest
import torch
from hypothesis import settings

from inkstream import load

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
_REFERENCE = pytest.param({"device": "cpu", "precision": 32}, id="reference")
_TUNED = [
    pytest.param({"device": "cpu", "precision": 16}, id="cpu"),
    pytest.param({"device": "cpu", "precision": 8}, id="cpu8"),
    pytest.param({"device": "cuda", "precision": 16}, id="cuda", marks=_needs_gpu),
]


def pytest_configure(config):
    """The run has a weight cache of its own, which its workers and subprocesses inherit."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="inkstream-weights-")
        os.environ["INKSTREAM_WEIGHT_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.fixture(scope="session", params=[_REFERENCE, *_TUNED])
def any_backend(request):
    """Settings for `create_backend`, `load` or `tiny_model`: once for each back end."""
    return request.param


@pytest.fixture(scope="session", params=_TUNED)
def tuned_backend(request):
    """The same, for the back ends that promise bit-identical answers."""
    return request.param


@pytest.fixture(scope="session")
def gpt2():
    """The real GPT-2 small, with default settings."""
    with load("openai-community/gpt2") as model:
        yield model


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A tiny random embedding model, whose name is its folder."""
    from tests.support.embedding import save_embedder  # transformers is slow to import

    folder = tmp_path_factory.mktemp("embedder")
    save_embedder(folder)
    with load(folder, device="cpu") as model:
        yield model
