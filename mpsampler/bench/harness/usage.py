"""CPU time and memory of a set of processes."""

import contextlib
from collections.abc import Iterable

import psutil

from mpsampler.bench.errors import BenchError
from mpsampler.ipc.memory.usage import held_by

__all__ = ["cpu_seconds", "memory_bytes", "resident_bytes"]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def memory_bytes(processes: Iterable[psutil.Process]) -> int:
    """Private memory, plus every page of every shared segment, counted once."""
    return _memory(processes, split_forks=True)


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    """The same, but with what forks share counted for each. It is quick enough to catch a peak."""
    return _memory(processes, split_forks=False)


def _memory(processes: Iterable[psutil.Process], *, split_forks: bool) -> int:
    held = held_by([process.pid for process in processes], split_forks=split_forks)
    if held is None:
        raise BenchError("measuring memory needs Linux 5.3 or later")
    return held
