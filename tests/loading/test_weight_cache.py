"""The folder of packed models: it serves only what was put there, and its failures are harmless."""

import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from inkstream.loading import archive, weight_cache
from inkstream.loading.weight_cache import WeightCache
from inkstream.settings import LoadSettings


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def cache_in(folder, **settings):
    return WeightCache(LoadSettings(weight_cache_dir=folder, threads=2, **settings))


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def test_arrays_come_back_whole_and_aligned(folder):
    arrays = [noise(size) for size in (0, 1, 77, archive.CHUNK_BYTES, 2 * archive.CHUNK_BYTES + 5)]
    cache_in(folder).put("a", "stamp", {"arrays": arrays})
    for kept, array in zip(cache_in(folder).get("a", "stamp")["arrays"], arrays, strict=True):
        assert np.array_equal(kept, array)
        assert not len(kept) or kept.ctypes.data % 64 == 0


def test_a_new_stamp_replaces_the_entry(folder):
    cache = cache_in(folder)
    cache.put("a", "old", 1)
    assert cache.get("a", "new") is None
    cache.put("a", "new", 2)
    assert [cache.get("a", "old"), cache.get("a", "new"), cache.get("b", "new")] == [None, 2, None]
    assert len(list(folder.iterdir())) == 1


def test_no_changed_byte_and_no_cut_goes_unnoticed(folder, caplog):
    cache = cache_in(folder)
    cache.put("a", "stamp", [noise(20), np.zeros(9, np.uint8)])
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for place, byte in enumerate(whole):
        for content in (whole[:place], whole[:place] + bytes([byte ^ 64]) + whole[place + 1 :]):
            path.write_bytes(content)
            assert cache.get("a", "stamp") is None
    assert caplog.messages == [f"Ignoring the damaged file {path}"] * 2 * len(whole)


def test_the_entry_used_longest_ago_makes_room_and_other_files_stay(folder):
    cache = cache_in(folder, weight_cache_mb=1)
    for age, name in enumerate("abc"):
        cache.put(name, "", noise(300_000))
        os.utime(folder / f"{name}{weight_cache.SUFFIX}", (age, age))
    (folder / "notes.txt").write_bytes(bytes(2_000_000))
    cache.get("a", "")
    cache.put("d", "", noise(300_000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_a_model_past_the_limit_evicts_nothing(folder, caplog):
    cache = cache_in(folder, weight_cache_mb=1)
    cache.put("small", "", 1)
    cache.put("large", "", noise(2**21))
    assert [cache.get("small", ""), cache.get("large", "")] == [1, None]
    assert "Raise weight_cache_mb to 3" in caplog.text


def test_a_limit_of_0_turns_it_off(folder, caplog):
    cache_in(folder).put("a", "", 1)
    off = cache_in(folder, weight_cache_mb=0)
    off.put("b", "", 2)
    assert [off.get("a", ""), cache_in(folder).get("b", "")] == [None, None]
    assert not caplog.text


def test_it_is_private_to_its_user(folder):
    cache_in(folder).put("a", "", 1)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_another_users_entry_is_not_read(folder, monkeypatch, caplog):
    cache_in(folder).put("a", "", 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda _: SimpleNamespace(st_uid=os.geteuid() + 1))
        assert cache_in(folder).get("a", "") is None
    assert "belongs to another user" in caplog.text


def test_a_folder_that_cannot_be_made_costs_a_warning(folder, caplog):
    folder.write_text("a file")
    cache_in(folder).put("a", "", 1)
    assert cache_in(folder).get("a", "") is None
    assert "Set INKSTREAM_WEIGHT_CACHE_DIR to a writable folder" in caplog.text


def test_a_nearly_full_disk_is_left_alone(folder, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    cache_in(folder).put("a", "", 1)
    assert not list(folder.iterdir())
    assert "nearly full" in caplog.text


def test_a_write_that_fails_halfway_leaves_nothing(folder, caplog):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, before[1]))
    try:
        cache_in(folder).put("a", "", np.zeros(2**24, np.uint8))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(folder.iterdir())
    assert "Cannot keep the packed weights" in caplog.text


def test_starts_at_the_same_time_see_only_whole_entries(folder, caplog):
    def put_and_get(number):
        cache_in(folder).put("a", "", np.full(100_000, number))
        return cache_in(folder).get("a", "")

    with ThreadPoolExecutor(4) as pool:
        seen = [each for each in pool.map(put_and_get, range(40)) if each is not None]
    assert {len(set(each)) for each in seen} == {1}
    assert len(list(folder.iterdir())) == 1
    assert not caplog.text


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("INKSTREAM_WEIGHT_CACHE_DIR", str(tmp_path / "moved"))
    cache_in(None).put("a", "", 1)
    monkeypatch.delenv("INKSTREAM_WEIGHT_CACHE_DIR")
    cache_in(None).put("b", "", 2)
    assert cache_in(tmp_path / "moved").get("a", "") == 1
    assert cache_in(tmp_path / "inkstream" / "weights").get("b", "") == 2
