"""The hardware and the software that a report was measured on."""

import contextlib
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import psutil

import mpsampler as mps

__all__ = ["hardware", "versions"]


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def hardware() -> dict[str, str]:
    return {
        "processor": _processor(),
        "cores": f"{mps.WorkerFactory().n_workers} usable cores",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions(peers: Iterable[str]) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ["mpsampler", "numpy", "torch", "mujoco", "ale_py", *peers]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
