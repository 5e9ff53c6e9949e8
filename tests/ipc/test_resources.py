"""Limits from affinity and cgroups."""

import os
from pathlib import Path

import pytest

from mpsampler.ipc.process.resources import available_memory, usable_cpus
from tests.failures.helpers import run_python
from tests.ipc.helpers import handler_raising


def machine(root, cgroup, files):
    for name, text in {"../../../proc/self/cgroup": cgroup, **files}.items():
        path = root / os.path.normpath(f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cpu_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert usable_cpus(machine(tmp_path, cgroup, files)) == expected


def test_default_worker_count_follows_affinity():
    script = """
import os, mpsampler
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(mpsampler.WorkerFactory().n_workers)
"""
    assert run_python("-c", script).stdout == "1\n"


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/", {"memory.max": 9000, "memory.current": 5000, "memory.stat": "inactive_file 700"}),
        (
            "0::/",
            {
                "memory.max": 9000,
                "memory.current": 8900,
                "memory.stat": "file 8000\nshmem 3000\nactive_file 4000\ninactive_file 1000\n"
                "file_dirty 300\nfile_writeback 100",
            },
        ),
        (
            "4:memory:/a",
            {
                "memory/a/memory.limit_in_bytes": 9000,
                "memory/a/memory.usage_in_bytes": 9000,
                "memory/a/memory.stat": "active_file 1\ntotal_active_file 4000\n"
                "total_inactive_file 1000\ntotal_dirty 300",
            },
        ),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": 9000, "memory/memory.usage_in_bytes": 4300},
        ),
    ],
)
def test_memory_limit(tmp_path, cgroup, files):
    assert available_memory(machine(tmp_path, cgroup, files)) == 4700


@pytest.mark.parametrize("measure", [available_memory, usable_cpus])
@pytest.mark.parametrize("kind", [TimeoutError, ValueError])
def test_signal_handlers_error_is_not_taken_for_a_missing_file(monkeypatch, measure, kind):
    def read_text(path):
        return "0::/" if path.name == "cgroup" else interrupt()

    with handler_raising(kind("mine")) as interrupt, monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", read_text)
        with pytest.raises(kind, match="mine"):
            measure()
