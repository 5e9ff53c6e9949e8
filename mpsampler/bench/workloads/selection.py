"""Which workloads a command line asks for."""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace

from mpsampler.bench.errors import BenchError, require
from mpsampler.bench.harness.results import Report
from mpsampler.bench.workloads.caller import caller_workloads
from mpsampler.bench.workloads.capabilities import capability_workloads
from mpsampler.bench.workloads.custom import custom_workload
from mpsampler.bench.workloads.inference import inference_workloads
from mpsampler.bench.workloads.many_cores import many_core_workloads
from mpsampler.bench.workloads.other_vector_envs import other_vector_env_workloads
from mpsampler.bench.workloads.population import population_workloads
from mpsampler.bench.workloads.replay import replay_workloads
from mpsampler.bench.workloads.standard import standard_workloads
from mpsampler.bench.workloads.vector_env import vector_env_workloads
from mpsampler.bench.workloads.waiting import waiting_workloads
from mpsampler.bench.workloads.workload import Workload

__all__ = ["WORKLOADS", "select"]

WORKLOADS = {
    workload.name: workload
    for group in (
        standard_workloads,
        vector_env_workloads,
        other_vector_env_workloads,
        caller_workloads,
        inference_workloads,
        many_core_workloads,
        capability_workloads,
        replay_workloads,
        population_workloads,
        waiting_workloads,
    )
    for workload in group()
}


def _matching(pattern: str, device: str | None) -> list[str]:
    if pattern == "all":
        return [name for name, each in WORKLOADS.items() if device or not each.task.device]
    names = fnmatch.filter(WORKLOADS, pattern)
    if not names:
        raise BenchError(f"there is no workload {pattern!r}; choose from {', '.join(WORKLOADS)}")
    return names


def select(
    names: Sequence[str],
    env_id: str | None,
    workers: int | None,
    envs_per_worker: int | None,
    baseline: Report | None,
    *,
    device: str | None = None,
    sweep: bool = False,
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

    def placed(workload: Workload) -> Workload:
        if not workload.task.device:
            return workload
        old = earlier[workload.name].device if workload.name in earlier else None
        return replace(workload, task=replace(workload.task, device=device or old or "cpu"))

    names = [name for pattern in names for name in _matching(pattern, device)]
    if not names and env_id is None:
        if baseline:
            names = [name for name in earlier if name in WORKLOADS]
        else:
            names = _matching("device-*" if device else "default", device)
    workloads = [placed(WORKLOADS[name].laid_out(*layout(name))) for name in dict.fromkeys(names)]
    if device and not any(workload.task.device for workload in workloads):
        raise BenchError("--device applies to the workloads 'device-*', and none of them is chosen")
    if {"default", "cartpole"} <= set(names):  # the peers need not run CartPole twice
        workloads = [replace(w, peers=()) if w.name == "default" else w for w in workloads]
    for workload in workloads:
        try:
            require(workload.needs)
        except BenchError as error:
            raise BenchError(f"workload {workload.name} {error}") from None
    if env_id is not None:
        workloads.append(custom_workload(env_id, *layout(env_id)))
    if sweep:
        workloads = [
            w if w.sweeps else replace(w, name=f"{w.name} by workers", sweeps=True)
            for w in workloads
        ]
    return [run for workload in workloads for run in workload.runs()]
