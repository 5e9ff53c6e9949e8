"""The hardware and the software that a report was measured on."""

import contextlib
import platform
from collections.abc import Iterable
from importlib import metadata

import psutil

from mpsampler.bench.errors import BenchError, require
from mpsampler.bench.harness.process import BenchProcess
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.ipc.system import host

__all__ = ["gpu", "hardware", "versions"]


def _name_of_gpu() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else ""


def gpu() -> str:
    """The name of the CUDA device. Raises if torch can use none."""
    require(["torch"])
    # In another process, because CUDA would take GPU memory in this one for the whole run.
    with BenchProcess(_name_of_gpu) as process:
        process.receive()
        process.send(str)
        name: str = process.receive()
    if not name:
        raise BenchError(
            f"--device cuda: torch {metadata.version('torch')} finds no CUDA device; it needs an "
            "NVIDIA GPU, its driver and a CUDA build of torch. --device cpu runs without them"
        )
    return name


def hardware() -> dict[str, str]:
    return {
        "processor": host.processor(),
        "cores": f"{usable_cpus()} usable cores",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions(peers: Iterable[str]) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ["mpsampler", "numpy", "torch", "mujoco", "ale_py", *peers]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
