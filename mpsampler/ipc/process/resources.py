"""How many cores and how much memory this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from mpsampler.ipc.process import openmp
from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.system import host

# In cgroups of version 2, then 1: the limit, the usage, the page cache, and its unwritten part.
_MEMORY_NAMES = (
    (
        "memory.max",
        "memory.current",
        ("active_file", "inactive_file"),
        ("file_dirty", "file_writeback"),
    ),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
        ("total_dirty", "total_writeback"),
    ),
)


def allowed_cpus() -> set[int]:
    """The CPUs that affinity allows this process; empty where the system does not say."""
    if not (host.LINUX and hasattr(os, "sched_getaffinity")):
        return set()
    return openmp.cpus_before_binding(set(os.sched_getaffinity(0)))


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPUs that affinity allows, or the cgroup quota rounded up if that is fewer.

    The ranks that torchrun has started on one machine get equal shares of them.
    """
    limits = [len(allowed_cpus()) or os.cpu_count() or 1]
    for folder in _cgroups("cpu", root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with ignoring(OSError, ValueError):  # no such file, or "max"
                quota, period = (int(w) for n in names for w in (folder / n).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return max(1, min(limits) // max(1, _torchrun_number("LOCAL_WORLD_SIZE")))


def rank() -> int:
    """This process's number in a distributed training, or 0 outside one."""
    return _torchrun_number("RANK") if _torchrun_number("WORLD_SIZE") > 1 else 0


def _torchrun_number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that could be used now, within the machine's and the cgroups' limits."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroups("memory", root):
        for limit, usage, cache, unwritten in _MEMORY_NAMES:
            with ignoring(OSError, ValueError):
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                clean = _statistics(folder, cache) - _statistics(folder, unwritten)
                limits.append(max(0, free + max(0, clean)))
    return int(min(limits))


def _statistics(folder: Path, names: tuple[str, ...]) -> int:
    with ignoring(OSError, ValueError):
        lines = map(str.split, (folder / "memory.stat").read_text().splitlines())
        return sum(int(value) for name, value in lines if name in names)
    return 0


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2: each one's limit applies."""
    lines = []
    with ignoring(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # In a container the mount is the cgroup itself, and the deeper folders do not exist.
            parts = Path(path).parts[1:]
            yield from (mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))
