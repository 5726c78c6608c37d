"""The default number of threads stays within a container's CPU quota."""

import pytest

from inkstream import cores

V1 = "4:memory:/other\n3:cpu,cpuacct:/docker/1\n0::/\n"


def v1(quota, folder="cpu"):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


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
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    if memberships:
        (tmp_path / "memberships").write_text(memberships)
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "cpu_count", lambda only_physical_cores: 8)
    assert cores.default_threads() == threads
