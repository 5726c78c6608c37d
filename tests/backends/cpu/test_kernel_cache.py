"""Compiled kernels are reused when they are sound and current, and compiled again otherwise."""

import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import numba
import pytest
from numba.core.codegen import JITCPUCodegen

from inkstream.backends.cpu.runtime.tasks import work
from inkstream.backends.cpu.simd import kernel_cache
from inkstream.backends.cpu.simd.compiler import entry_point
from inkstream.backends.cpu.simd.fingerprint import fingerprint

IMPORT = "from inkstream.backends.cpu.simd.compiler import entry_point, kernel\n"
SOURCES = {
    "__init__": "",
    "settings": "FACTOR = 2\nUNRELATED = 1\n",
    "deep": f"{IMPORT}@kernel\ndef offset(): return 1\n",
    "helpers": f"{IMPORT}from . import deep\n@kernel\ndef shift(x): return x + deep.offset()\n",
    "main": f"{IMPORT}from .helpers import shift\nfrom .settings import FACTOR\n"
    "@entry_point\ndef entry(x): return shift(FACTOR * x)\n",
}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "inkstream" / "cpu-kernels"


@pytest.fixture
def run_package(monkeypatch, tmp_path_factory):
    """Runs a copy of SOURCES from a new folder, and gives (the answer, whether it was compiled)."""

    def run(**changes):
        package = tmp_path_factory.mktemp("copy") / "toy"
        package.mkdir()
        for name, source in (SOURCES | changes).items():
            (package / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(package.parent)
        try:
            entry = importlib.import_module("toy.main").entry
            return entry(10), bool(entry.stats.cache_misses)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
                del sys.modules[name]

    return run


def double(number):
    return 2 * number


def compiles(number=4):
    """Whether a new start has to compile `double`."""
    entry = entry_point(double)
    assert entry(number) == 2 * number
    return bool(entry.stats.cache_misses)


def test_the_key_follows_what_a_kernel_uses_and_nothing_else(run_package):
    assert run_package() == (21, True)
    assert run_package() == (21, False)
    assert run_package(settings="FACTOR = 2\nUNRELATED = 5\n") == (21, False)
    assert run_package(settings="FACTOR = 3\n") == (31, True)
    assert run_package(deep=SOURCES["deep"].replace("return 1", "return 7")) == (27, True)


def test_kernels_from_one_factory_are_kept_apart():
    def times(factor):
        return entry_point(lambda number: factor * number)

    assert [times(factor)(5) for factor in (2, 3, 2)] == [10, 15, 10]


def test_the_real_key_holds_no_path_or_address():
    key = fingerprint(work.py_func).decode()
    assert "def attend(" in key
    assert "class Team" not in key
    assert str(Path(kernel_cache.__file__).parents[4]) not in key
    assert " at 0x" not in key


@pytest.mark.parametrize(
    "change",
    [
        (numba, "__version__", "0.1"),
        (llvmlite, "__version__", "0.1"),
        (JITCPUCodegen, "magic_tuple", lambda _: ("another", "processor")),
    ],
    ids=["numba", "llvmlite", "processor"],
)
def test_another_compiler_or_processor_has_its_own_entry(monkeypatch, change):
    assert compiles()
    with monkeypatch.context() as patch:
        patch.setattr(*change)
        assert compiles()
    assert not compiles()


def flip(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: flip(content, 0),
        lambda content: flip(content, len(content) // 2),
        lambda content: content[:100] + content[200:],
    ],
    ids=["empty", "truncated", "checksum", "code", "gap"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    assert compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles()
    assert not compiles()


def test_an_entry_under_the_name_of_another_is_rebuilt(folder):
    assert compiles(4)
    (for_integers,) = folder.iterdir()
    assert compiles(0.25)
    (for_floats,) = set(folder.iterdir()) - {for_integers}
    for_integers.replace(for_floats)
    assert compiles(0.25)
    assert compiles(4)


def test_a_reader_never_sees_half_of_what_others_write(folder):
    code = bytes(1 << 20)

    def write_and_read(_):
        kernel_cache._write("entry", code)
        return kernel_cache._read("entry") == code

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(24)))
    assert [path.name for path in folder.iterdir()] == ["entry"]


def test_a_read_only_cache_is_used(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError  # root would pass over a folder's mode

    assert compiles()
    for name in ("utime", "mkdir", "replace"):
        monkeypatch.setattr(os, name, refuse)
    assert not compiles()


def test_an_unwritable_cache_costs_a_recompile_and_says_what_to_set(monkeypatch, tmp_path):
    warnings = []
    monkeypatch.setattr(kernel_cache.logger, "warning", lambda text, *_: warnings.append(text))
    (tmp_path / "cache").write_text("a file, where a folder should be")
    assert compiles()
    assert compiles()
    assert "XDG_CACHE_HOME" in warnings[0]


def test_only_the_most_recently_used_entries_are_kept(folder):
    assert compiles()
    (used,) = folder.iterdir()
    for second in range(1, 2 * kernel_cache.ENTRIES_PER_KERNEL):
        (folder / f"double-{second}").touch()
        os.utime(folder / f"double-{second}", (second, second))
    os.utime(used, (0, 0))
    assert not compiles()
    assert compiles(0.25)
    assert len(list(folder.iterdir())) == kernel_cache.ENTRIES_PER_KERNEL
    assert used.exists()
    assert not (folder / "double-1").exists()


def test_only_a_first_start_announces_the_wait(monkeypatch):
    messages = []
    monkeypatch.setattr(kernel_cache.logger, "info", lambda *message: messages.append(message))
    assert compiles()
    assert not compiles()
    assert len(messages) == 1
