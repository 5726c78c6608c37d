"""Several models in one memory budget, and the memory of a model that has been closed."""

import gc
import threading
import weakref

import pytest

from inkstream.backends import fit
from inkstream.backends.interface import MEBIBYTE
from inkstream.backends.neighbours import Neighbours
from inkstream.errors import DeviceError
from inkstream.together import load_together
from tests.support.checkpoints import save_random
from tests.support.models import tiny_model

SETTINGS = {"device": "cpu", "precision": 32, "max_batch": 500}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random(folder)
    return folder


def kv_tokens(sources):
    models = load_together(sources, **SETTINGS)
    return [model.engine.lengths.kv_tokens for model in models.values()]


def test_models_divide_the_memory_that_all_their_weights_leave(folder, monkeypatch):
    monkeypatch.setattr(fit, "usable_memory", lambda: fit.RUNTIME_BYTES + 20 * MEBIBYTE)
    (alone,) = kv_tokens({"a": folder})
    first, second = kv_tokens({"a": folder, "b": folder})
    assert 0.45 * alone < first == second < 0.5 * alone


def test_models_that_fit_only_one_at_a_time_are_refused():
    assert Neighbours().part_of_host(600 * MEBIBYTE) == 600 * MEBIBYTE
    with pytest.raises(DeviceError, match="beside the 900 MB that other models take"):
        Neighbours([400 * MEBIBYTE], [500 * MEBIBYTE]).part_of_host(600 * MEBIBYTE)


def test_on_a_gpu_a_model_leaves_room_for_the_later_ones():
    others = Neighbours([700 * MEBIBYTE], [100 * MEBIBYTE, 300 * MEBIBYTE])
    assert others.part_of_gpu(1000 * MEBIBYTE, share=0.5) == 100 * MEBIBYTE


def test_a_failure_closes_the_models_that_have_started(folder, monkeypatch):
    sizes, before = iter([2**40, 0]), set(threading.enumerate())
    monkeypatch.setattr(fit, "_left", lambda *_: next(sizes))
    with pytest.raises(DeviceError, match="does not fit"):
        load_together({"a": folder, "b": folder}, **SETTINGS)
    assert set(threading.enumerate()) <= before


def test_an_embedding_model_is_spared_what_is_meant_for_its_neighbour(folder, embedder, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    sources = {"talk": folder, "find": embedder.name}
    models = load_together(sources, device="cpu", precision=4, chat_template=template).values()
    assert [model.engine.backend.precision for model in models] == [4, 8]
    assert [bool(model.tokenizer.chat_template) for model in models] == [True, False]


def test_closing_frees_the_weights_and_the_kv_cache_at_once():
    with tiny_model(device="cpu") as model:
        model.generate("a")
        backend = model.engine.backend
        weights = (each.base for each in backend._constants.values())
        held = list(map(weakref.ref, [*backend._arena._regions, *weights]))
        gc.disable()
    try:
        assert [each() for each in held] == [None] * len(held)
    finally:
        gc.enable()
