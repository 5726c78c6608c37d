"""Threads and memory stay within a container's limits."""

import psutil
import pytest

from inkstream import load, machine
from inkstream.backends import fit
from inkstream.backends.interface import PAGE_SIZE, Capacity
from inkstream.errors import DeviceError

V1 = "4:memory:/other\n3:cpu,cpuacct:/docker/1\n0::/\n"


def v1(quota, folder="cpu"):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


def contain(monkeypatch, tmp_path, memberships, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    if memberships:
        (tmp_path / "memberships").write_text(memberships)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIPS", tmp_path / "memberships")


@pytest.mark.parametrize(
    ("memberships", "files", "threads"),
    [
        ("0::/\n", {"cpu.max": "150000 100000"}, 1),
        ("0::/\n", {"cpu.max": "200000 100000"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000"}, 8),
        ("0::/\n", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b\n", {"a/cpu.max": "175000 50000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a\n", {"b/cpu.max": "100000 100000"}, 8),
        (V1, v1("150000"), 1),
        (V1, v1("-1"), 8),
        (V1, v1("-1") | v1("490000", "cpu/docker/1"), 4),
        (None, {}, 8),
    ],
)
def test_the_tightest_quota_is_rounded_down(monkeypatch, tmp_path, memberships, files, threads):
    contain(monkeypatch, tmp_path, memberships, files)
    monkeypatch.setattr(machine, "cpu_count", lambda only_physical_cores: 8)
    assert machine.default_threads() == threads


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/a/b\n", {"a/memory.max": "1000", "a/b/memory.max": "max"}),
        (
            V1,
            {"memory/other/memory.limit_in_bytes": "1000", "memory/memory.limit_in_bytes": "2000"},
        ),
    ],
)
def test_the_tightest_memory_limit_counts(monkeypatch, tmp_path, memberships, files):
    contain(monkeypatch, tmp_path, None, {})
    assert machine.usable_memory() == psutil.virtual_memory().total
    contain(monkeypatch, tmp_path, memberships, files)
    assert machine.usable_memory() == 1000


@pytest.mark.parametrize(
    ("gigabytes", "context", "tokens"),
    [(16, 40_960, 40_960), (4, 40_960, 17_152), (16, 512, 9_360)],
)
def test_the_default_kv_cache_holds_a_whole_context_if_memory_allows(
    monkeypatch, gigabytes, context, tokens
):
    monkeypatch.setattr(fit, "usable_memory", lambda: gigabytes * 2**30)
    capacity = Capacity(64, 128, spare_bytes=fit.spare_bytes(600_000_000, 16))
    qwen3_page_bytes = 28 * 8 * 128 * 2 * 2 * PAGE_SIZE
    assert capacity.pages(context, qwen3_page_bytes) * PAGE_SIZE == tokens


@pytest.mark.parametrize(("megabytes", "fits"), [(4800, False), (6200, True)])
def test_a_draft_is_made_only_with_room_to_calibrate_it(monkeypatch, megabytes, fits):
    monkeypatch.setattr(fit, "usable_memory", lambda: megabytes * 2**20)
    assert fit.draft_fits(1_700_000_000, 16) == fits
    assert fit.spare_bytes(1_700_000_000, 16, draft=True) < fit.spare_bytes(1_700_000_000, 16)


@pytest.mark.parametrize(
    ("megabytes", "precision", "remedy"),
    [
        (800, 32, "Set precision to 16"),
        (650, 16, "Set precision to 8"),
        (500, 8, "smaller model"),
        (700, 4, "Set precision to 8"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_the_precision_that_would(
    monkeypatch, megabytes, precision, remedy
):
    monkeypatch.setattr(fit, "usable_memory", lambda: megabytes * 2**20)
    with pytest.raises(DeviceError, match=f"may use {megabytes} MB.*{remedy}$"):
        load("openai-community/gpt2", device="cpu", precision=precision)


def test_a_mac_uses_its_performance_cores(monkeypatch):
    counts = {"hw.physicalcpu": b"10\n", "hw.perflevel0.physicalcpu": b"6\n"}
    monkeypatch.setattr(machine.sys, "platform", "darwin")
    monkeypatch.setattr(machine.subprocess, "check_output", lambda command: counts[command[-1]])
    assert machine.default_threads() == 6
