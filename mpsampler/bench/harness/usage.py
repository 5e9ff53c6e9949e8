"""CPU time and memory of a set of processes."""

import contextlib
import stat
from collections.abc import Iterable
from pathlib import Path

import psutil

from mpsampler.bench.errors import BenchError

__all__ = ["cpu_seconds", "memory_bytes"]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def memory_bytes(processes: Iterable[psutil.Process]) -> int:
    """Private resident memory, plus every page of every shared segment, counted once.

    RSS counts a shared page once for each process, and PSS misses pages that are reserved but not
    yet touched. A segment is an open file with no name, and its size on disk has neither fault.
    """
    if not Path("/proc/self/status").exists():
        raise BenchError("measuring memory needs Linux's /proc")
    private = 0
    segments = {}
    for process in processes:
        folder = Path("/proc", str(process.pid))
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for line in (folder / "status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    private += 1024 * int(line.split()[1])
            for descriptor in (folder / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    file = descriptor.stat()
                    if stat.S_ISREG(file.st_mode) and file.st_nlink == 0:
                        segments[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return private + sum(segments.values())
