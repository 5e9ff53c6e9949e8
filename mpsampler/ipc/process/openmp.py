"""What an OpenMP runtime, such as torch's, does to a process that is about to start workers."""

import ctypes
import os
import re
from collections.abc import Iterator

from mpsampler.ipc.signals import ignoring

#: With any of these set, a runtime binds the main thread of every process to the same core.
BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

_PAUSE_SOFT = 1


def cpus_before_binding(cpus: set[int]) -> set[int]:
    """All the CPUs that OpenMP may use, if it has bound this thread to ``cpus``; else ``cpus``."""
    if not any(name in os.environ for name in BINDING_VARIABLES):
        return cpus
    allowed = set(cpus)
    for runtime in _runtimes("omp_get_place_proc_ids"):
        places = [_place(runtime, index) for index in range(runtime.omp_get_num_places())]
        if cpus in places:
            allowed.update(*places)
    return allowed


def end_idle_threads() -> None:
    """Before a fork, or GNU's runtime waits in the child for threads that were left behind.

    It starts new ones when it next needs them.
    """
    for runtime in _runtimes("omp_pause_resource_all"):
        runtime.omp_pause_resource_all(_PAUSE_SOFT)


def limit_threads(threads: int) -> None:
    """After a fork, when it is too late for ``OMP_NUM_THREADS``."""
    for runtime in _runtimes("omp_set_num_threads"):
        runtime.omp_set_num_threads(threads)


def _place(runtime: ctypes.CDLL, index: int) -> set[int]:
    cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(index))()
    runtime.omp_get_place_proc_ids(index, cpus)
    return set(cpus)


def _runtimes(function: str) -> Iterator[ctypes.CDLL]:
    """The loaded runtimes that have ``function``. Each wheel may bring a copy of its own."""
    maps = b""
    with ignoring(OSError), open("/proc/self/maps", "rb") as file:
        maps = file.read()
    paths = {line.split(None, 5)[-1] for line in maps.splitlines() if b"omp" in line}
    for path in paths:
        if re.match(rb"lib(gomp|iomp5|omp)[-.]", os.path.basename(path)):
            with ignoring(OSError):  # its file may have been deleted
                runtime = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
                if hasattr(runtime, function):
                    yield runtime
