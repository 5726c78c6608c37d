"""The cores, memory and cache folders that this process may use, inside a container or not."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from joblib import cpu_count

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
NO_FOLDER = (OSError, RuntimeError)
"""What using a `cache_folder` can raise. The second is for a user who has no home."""


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inkstream", name)


def default_threads() -> int:
    """One for each physical core that the process may use, within its CPU quota.

    joblib rounds a quota up. But threads spin while they wait for each other, so they would use up
    the quota early in each period, and all stand still for the rest of it.
    """
    if sys.platform == "darwin":
        return _performance_cores()
    cores: int = cpu_count(only_physical_cores=True)
    return max(1, min([cores, *_quotas()]))


def usable_memory() -> int:
    """In bytes: all that the machine has, or the tightest limit of a control group."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # v2, v1
            with suppress(FileNotFoundError, PermissionError):
                if (limit := (folder / name).read_text().strip()) != "max":
                    limits.append(int(limit))
    return min(limits)


def _performance_cores() -> int:
    """A Mac's efficiency cores are several times slower, and the others would wait for them."""
    return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))


def _quotas() -> Iterator[int]:
    """The whole cores allowed by each control group above the process that sets a limit."""
    for folder in _control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with suppress(FileNotFoundError, PermissionError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) // int(period)


def _control_groups(controller: str) -> Iterator[Path]:
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = CGROUPS / controller if controllers else CGROUPS
                group = PurePosixPath(path.lstrip("/"))
                yield from (root / level for level in (group, *group.parents))
