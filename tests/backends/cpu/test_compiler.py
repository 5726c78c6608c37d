"""Where compiled kernels are kept, and what a user is told about it."""

import logging
from contextlib import closing

import numba.core.caching
import pytest

from inkstream.backends.choice import create_backend
from inkstream.backends.cpu import backend
from inkstream.backends.cpu.simd import compiler
from inkstream.errors import DeviceError
from inkstream.spec import spec_of
from tests.support.models import TINY, random_gpt


def double(number):
    return 2 * number


def test_an_entry_point_is_kept_in_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "CACHE_FOLDER", tmp_path)
    entry = compiler.entry_point(double)
    assert not compiler.is_compiled(entry)
    assert entry(4) == 8
    assert compiler.is_compiled(compiler.entry_point(double))
    assert list(tmp_path.rglob("*.nbi"))


def test_without_a_writable_folder_the_error_says_what_to_set(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching.tempfile, "TemporaryFile", refuse)
    with pytest.raises(DeviceError, match="XDG_CACHE_HOME"):
        compiler.entry_point(double)


@pytest.mark.parametrize("compiled", [False, True])
def test_only_a_first_start_announces_the_wait(monkeypatch, compiled):
    messages = []
    monkeypatch.setattr(backend, "is_compiled", lambda _: compiled)
    monkeypatch.setattr(logging.getLogger(backend.__name__), "info", messages.append)
    with closing(create_backend(spec_of(TINY), random_gpt().state_dict(), device="cpu")):
        assert len(messages) == (not compiled)
