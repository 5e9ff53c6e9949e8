"""CPU time and memory of a set of processes."""

import contextlib
import stat
from collections.abc import Iterable
from pathlib import Path

import psutil

from mpsampler.bench.errors import BenchError

__all__ = ["cpu_seconds", "memory_bytes", "resident_bytes"]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def memory_bytes(processes: Iterable[psutil.Process]) -> int:
    """Private memory, plus every page of every shared segment, counted once.

    A private page that forked processes still share is split between them. A segment is an open
    file with no name. It counts by its size on disk, since PSS misses pages that are reserved but
    not yet touched.
    """
    return _memory(processes, "smaps_rollup", "Pss_Anon:")


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    """The same, but with what forks share counted for each. It is quick enough to catch a peak."""
    return _memory(processes, "status", "RssAnon:")


def _memory(processes: Iterable[psutil.Process], name: str, field: str) -> int:
    own = Path("/proc/self", name)
    if not own.exists() or field not in own.read_text():
        raise BenchError("measuring memory needs the /proc of Linux 5.3 or later")
    private = 0
    segments = {}
    for process in processes:
        folder = Path("/proc", str(process.pid))
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for line in (folder / name).read_text().splitlines():
                if line.startswith(field):
                    private += 1024 * int(line.split()[1])
            for descriptor in (folder / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    file = descriptor.stat()
                    if stat.S_ISREG(file.st_mode) and file.st_nlink == 0:
                        segments[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return private + sum(segments.values())
