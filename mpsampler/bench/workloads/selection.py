"""Which workloads a command line asks for."""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace

from mpsampler.bench.errors import BenchError, require
from mpsampler.bench.harness.results import Report
from mpsampler.bench.workloads.capabilities import capability_workloads
from mpsampler.bench.workloads.custom import custom_workload
from mpsampler.bench.workloads.inference import inference_workloads
from mpsampler.bench.workloads.standard import standard_workloads
from mpsampler.bench.workloads.vector_env import vector_env_workloads
from mpsampler.bench.workloads.workload import Workload

__all__ = ["WORKLOADS", "select"]

WORKLOADS = {
    workload.name: workload
    for group in (
        standard_workloads,
        vector_env_workloads,
        inference_workloads,
        capability_workloads,
    )
    for workload in group()
}


def _matching(pattern: str) -> list[str]:
    names = fnmatch.filter(WORKLOADS, "*" if pattern == "all" else pattern)
    if not names:
        raise BenchError(f"there is no workload {pattern!r}; choose from {', '.join(WORKLOADS)}")
    return names


def select(
    names: Sequence[str],
    env_id: str | None,
    workers: int | None,
    envs_per_worker: int | None,
    baseline: Report | None,
) -> list[Workload]:
    """What is not given comes from the baseline, and failing that from the defaults.

    A baseline never chooses an env: naming one can import a module, which a file should not do.
    """
    earlier = {result.name: result for result in baseline.results} if baseline else {}

    def layout(name: str) -> tuple[int | None, int | None]:
        if name not in earlier:
            return workers, envs_per_worker
        old = earlier[name]
        return workers or max(1, old.workers), envs_per_worker or max(1, old.envs_per_worker)

    names = [name for pattern in names for name in _matching(pattern)]
    if not names and env_id is None:
        names = [name for name in earlier if name in WORKLOADS] if baseline else ["default"]
    workloads = [WORKLOADS[name].laid_out(*layout(name)) for name in dict.fromkeys(names)]
    if {"default", "cartpole"} <= set(names):  # the peers need not run CartPole twice
        workloads = [replace(w, has_peers=False) if w.name == "default" else w for w in workloads]
    for workload in workloads:
        try:
            require(workload.needs)
        except BenchError as error:
            raise BenchError(f"workload {workload.name} {error}") from None
    if env_id is not None:
        workloads.append(custom_workload(env_id, *layout(env_id)))
    return workloads
