"""How many cores and how much memory this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPUs that affinity allows, or the cgroup quota rounded up if that is fewer."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1]
    for folder in _cgroups("cpu", root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = (int(w) for n in names for w in (folder / n).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that could be used now, within the machine's and the cgroups' limits."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroups("memory", root):
        for limit, usage, cache in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            with contextlib.suppress(OSError, ValueError):
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                limits.append(max(0, free + _statistic(folder, cache)))
    return int(min(limits))


def _statistic(folder: Path, name: str) -> int:
    with contextlib.suppress(OSError, ValueError):
        words = (folder / "memory.stat").read_text().split()
        return int(words[words.index(name) + 1])
    return 0


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2: each one's limit applies."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # In a container the mount is the cgroup itself, and the deeper folders do not exist.
            parts = Path(path).parts[1:]
            yield from (mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))
