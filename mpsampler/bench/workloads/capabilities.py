"""The workloads that each measure one capability of the sampler."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.workloads import envs
from mpsampler.bench.workloads.limit import BareMultiAgentLoop
from mpsampler.bench.workloads.policies import LargePolicy, numpy_mlp
from mpsampler.bench.workloads.sampling import CountedSampling, Learning, SamplingWithoutUpdates
from mpsampler.bench.workloads.standard import CARTPOLE, CHEETAH, PIXELS
from mpsampler.bench.workloads.workload import Workload, limit, sampler

__all__ = ["capability_workloads"]

_Rows = Mapping[str, Row]
_KINDS = {"fragments": True, "whole episodes": False}


def _vector(make: Callable[..., Any], target: float, task: Task) -> list[Contender]:
    envpool = PEERS["EnvPool"]
    # The target is set against one EnvPool thread for each of our workers. With cheap envs fewer
    # can be faster, so that is shown too.
    reference = replace(
        envpool.contender(task, pool_threads=task.workers),
        name=f"EnvPool (threads={task.workers})",
        optional=False,
    )
    vector_env = partial(make, task.envpool_id, task.envs_per_worker)
    return [
        reference,
        sampler("fragments", task, versus=reference.name, target=target, vector_env=vector_env),
        replace(envpool.contender(task, versus=reference.name), name="EnvPool (best threads)"),
        replace(
            envpool.contender(task, versus=reference.name, pool_threads=task.workers, groups=1),
            name="EnvPool (synchronous)",
        ),
    ]


def _large_update(task: Task) -> list[Contender]:
    # The same steps in every call, so that the ratios of rates are ratios of time.
    task = replace(task, steps=2 * task.total_envs)
    first = "100 MB to 1 worker"
    none = partial(sampler, task=task, runner=SamplingWithoutUpdates)
    return [
        sampler(first, replace(task, workers=1), versus=None),
        *(
            sampler(f"100 MB to {workers} workers", replace(task, workers=workers), versus=first)
            for workers in (task.workers, 2 * task.workers)
            if workers > 1
        ),
        none("None", versus=None, update_first=False),
        none("None after 100 MB", versus="None", update_first=True),
    ]


def _large_update_figures(rows: _Rows) -> list[Figure]:
    return [
        Figure.of(f"{name}: on the queues", [row.details["queue_bytes"]], unit="bytes a call")
        for name, row in rows.items()
    ]


def _overlap(task: Task) -> list[Contender]:
    return [
        sampler("sequential", task, versus=None, runner=Learning, overlap=False),
        sampler("submit", task, versus=None, runner=Learning, overlap=True),
    ]


def _overlap_figures(rows: _Rows) -> list[Figure]:
    unit = "x sampling and learning in turn"
    return [
        Figure.of(
            "submit", rows["submit"].series["gain"], unit=unit, at_least=1.8, better="higher"
        ),
        # Below 1 by as much as sampling is slower after a pause.
        Figure.of("sequential", rows["sequential"].series["gain"], unit=unit),
    ]


def _uneven(task: Task) -> list[Contender]:
    counted = partial(sampler, task=task, runner=CountedSampling)
    return [
        limit(task),
        counted("balanced, fragments", target=0.90, quota="balanced"),
        counted("balanced, whole episodes", target=0.90, quota="balanced", fragments=False),
        counted("fixed, whole episodes", fragments=False),
    ]


def _uneven_figures(rows: _Rows) -> list[Figure]:
    dropped = sum(row.details.get("steps_dropped", 0) for row in rows.values())
    return [Figure.of("taken but not returned", [dropped], unit="steps", at_most=0)]


def _many_workers(task: Task) -> list[Contender]:
    one = replace(task, workers=1, steps=task.steps // task.workers)
    many = sampler("all workers", task, versus="one worker", target=0.90)
    # Even sleeping takes some CPU, so bare loops show how much of a shortfall is the machine's.
    bare = replace(limit(task), name="bare loops", versus="one worker")
    scaled = [replace(each, times=task.workers) for each in (many, bare)]
    return [sampler("one worker", one, versus=None), *scaled]


def _many_workers_figures(rows: _Rows) -> list[Figure]:
    percent = 100 * rows["all workers"].details["parent_cpu"]
    # Workers that spin while they wait for each other show here, even when the rate holds up.
    ours, bare = (rows[name].details["cpu_per_step"] for name in ("all workers", "bare loops"))
    return [
        Figure.of("parent's CPU", [percent], unit="% of a core", at_most=5),
        Figure.of("CPU of all processes", [1e6 * ours], unit="us a step"),
        Figure.of("CPU of the bare loops", [1e6 * bare], unit="us a step"),
        *(
            Figure.of(f"start-up of {name}", [row.details["startup_seconds"]], unit="s")
            for name, row in rows.items()
            if "startup_seconds" in row.details
        ),
    ]


def _multi_agent(task: Task) -> list[Contender]:
    ours = [sampler(kind, task, target=0.75, fragments=each) for kind, each in _KINDS.items()]
    return [limit(task, BareMultiAgentLoop), *ours]


def _memory(task: Task) -> list[Contender]:
    return [
        replace(sampler(kind, task, versus=None, fragments=fragments), watch_memory=True)
        for kind, fragments in _KINDS.items()
    ]


def _memory_figures(rows: _Rows) -> list[Figure]:
    return [
        Figure.of(
            f"{name}: peak above idle",
            [row.details["peak_bytes"] / row.details["batch_bytes"]],
            unit="batches",
            # The caller holds two batches. The twentieth is for the interpreter's own growth.
            at_most=2.05 if _KINDS[name] else 3,
            better="lower",
        )
        for name, row in rows.items()
    ]


def _scaling(task: Task) -> list[Contender]:
    large = replace(task, steps=10 * task.steps)
    return [
        contender
        for kind, fragments in _KINDS.items()
        for contender in (
            sampler(kind, task, versus=None, fragments=fragments),
            sampler(f"{kind}, 10x batch", large, versus=kind, fragments=fragments),
        )
    ]


def _scaling_figures(rows: _Rows) -> list[Figure]:
    figures = []
    for kind in _KINDS:
        pairs = zip(rows[kind].rates, rows[f"{kind}, 10x batch"].rates, strict=True)
        times = [10 * small / large for small, large in pairs]
        figures.append(Figure.of(f"{kind}: 10x the steps take", times, unit="x (linear is 10)"))
    return figures


def capability_workloads() -> list[Workload]:
    native = "gymnasium's vector CartPole inside the workers, torch MLP"
    return [
        Workload(
            "vector-32",
            native,
            CARTPOLE,
            partial(_vector, envs.make_native_vector, 1.05),
            needs=("torch", "envpool"),
            steps_per_env=256,
        ),
        Workload(
            "vector-512",
            native,
            replace(CARTPOLE, envs_per_worker=256),
            partial(_vector, envs.make_native_vector, 2.0),
            needs=("torch", "envpool"),
            steps_per_env=256,
        ),
        Workload(
            "vector-cheetah",
            "EnvPool's HalfCheetah inside the workers, torch MLP",
            CHEETAH,
            partial(_vector, envs.make_envpool, 1.05),
            needs=("torch", "mujoco", "envpool"),
            steps_per_env=256,
        ),
        Workload(
            "large-update",
            "CartPole-v1, numpy MLP beside 100 MB of parameters",
            replace(CARTPOLE, policy=LargePolicy, workers=2),
            _large_update,
            _large_update_figures,
            steps_per_env=2,
        ),
        Workload(
            "overlap",
            "CartPole-v1, torch MLP, a learner that waits as long as sampling takes",
            CARTPOLE,
            _overlap,
            _overlap_figures,
            needs=("torch",),
            steps_per_env=256,
        ),
        Workload(
            "uneven",
            "CartPole-v1 at 100 us a step, 400 us in one worker, numpy MLP",
            Task(
                partial(envs.SlowCartPole, 100e-6),
                numpy_mlp,
                first_env=partial(envs.SlowCartPole, 400e-6),
            ),
            _uneven,
            _uneven_figures,
            steps_per_env=256,
        ),
        Workload(
            "many-workers",
            "envs that sleep 1 ms a step, numpy MLP",
            Task(envs.SleepingEnv, numpy_mlp, workers=32),
            _many_workers,
            _many_workers_figures,
            steps_per_env=16,
        ),
        Workload(
            "multi-agent",
            "MPE's simple_spread with three agents, torch MLP; env steps",
            replace(CARTPOLE, env=envs.make_simple_spread, envpool_id=None),
            _multi_agent,
            needs=("torch", "pettingzoo", "mpe2"),
            steps_per_env=50,
        ),
        Workload(
            "memory",
            "the pixels workload, each batch held until the next arrives",
            replace(PIXELS, workers=2),
            _memory,
            _memory_figures,
            needs=("torch",),
        ),
        Workload(
            "scaling",
            "CartPole-v1, torch MLP, at one and ten times the batch",
            CARTPOLE,
            _scaling,
            _scaling_figures,
            needs=("torch",),
            steps_per_env=256,
        ),
    ]
