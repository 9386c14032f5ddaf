"""The limits that Linux's control groups put on this process, as under Slurm, Docker and Kubernetes.

A group's limit also binds the groups below it, so each answer is the tightest from the process's own group up to the
root. Version 1 has a tree for each controller, and version 2 one for all.
"""

import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of the limit and of the use, and the prefix of the totals in memory.stat: in version 2, and in version 1.
_MEMORY_FILES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def _words(path: Path) -> list[str]:
    """No words where there is no such file, as on other systems, or in a group without that controller."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _folders(controller: str) -> Iterator[Path]:
    """In a container, the upper part of a group's path may be hidden; the mount itself is then the group."""
    for line in _words(MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            tree = MOUNT / controller if controllers else MOUNT
            yield from (tree / part for part in (own, *own.parents))


def free_bytes() -> float:
    """What this process can still allocate before it is killed; infinite if no group limits it."""
    free = math.inf
    for folder in _folders("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            if (limit := _words(folder / limit_file)) and limit[0].isdigit():
                words = _words(folder / "memory.stat")
                counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                # Cached files count as used, but the kernel drops them before it kills anything.
                cached = sum(counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                used = sum(map(int, _words(folder / use_file))) - cached
                free = min(free, max(0, int(limit[0]) - max(0, used)))
    return free


def cores() -> float:
    """How many cores' worth of time this process may use; infinite if no group limits it."""
    least = math.inf
    for folder in _folders("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            least = min(least, math.ceil(int(quota[0]) / int(quota[1])))
    return least
