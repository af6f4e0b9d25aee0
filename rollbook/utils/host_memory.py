"""Measure the host memory that this process may use. Slurm and containers limit it below the machine's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By controller, which is unnamed in cgroups v2: the limit's file, and the statistics of what cannot be reclaimed.
_CONTROLLERS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroup_limits())])


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield each memory limit of this process's cgroup and of its ancestors, with the bytes that are used under it."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CONTROLLERS:
            continue
        limit_file, used_names = _CONTROLLERS[controller]
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            folder = _CGROUPS / controller / ancestor
            with contextlib.suppress(OSError, ValueError):  # A cgroup without a limit has no such file, or says "max".
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit_file).read_text()), sum(int(statistics.get(name, 0)) for name in used_names)
