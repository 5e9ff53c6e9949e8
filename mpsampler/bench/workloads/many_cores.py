"""The workloads about what grows with the number of workers: speed, the caller's work, start-up."""

import multiprocessing
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

import mpsampler as mps
from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Task
from mpsampler.bench.harness.usage import memory_bytes
from mpsampler.bench.workloads.envs import SleepingEnv
from mpsampler.bench.workloads.limit import BareLoop
from mpsampler.bench.workloads.policies import FixedActions
from mpsampler.bench.workloads.sampling import ParentInference
from mpsampler.bench.workloads.standard import CARTPOLE, on_env
from mpsampler.bench.workloads.vector_env import Stepping, storing_vector_env
from mpsampler.bench.workloads.workload import LIMIT, PARENT, VECTOR_ENV, Workload, limit, sampler

__all__ = ["many_core_workloads"]

_Rows = Mapping[str, Row]
_PIPES, _ONE, _ALL = "bare pipes", "one worker", "all workers"


def _step_when_asked(task: Task, worker: int, requests: int, replies: int) -> None:
    loop = BareLoop(task, worker)
    while os.read(requests, 1):
        loop.collect()
        os.write(replies, b".")


class _BarePipes(Runner):
    """The least that a caller who blocks can do at a step: a byte to each process, and one back."""

    def __init__(self, task: Task) -> None:
        self._steps = task.total_envs
        self._requests: list[int] = []
        self._replies: list[int] = []
        for worker in range(task.workers):
            (asked, ask), (answered, answer) = os.pipe(), os.pipe()
            multiprocessing.get_context("fork").Process(
                target=_step_when_asked, args=(task, worker, asked, answer), daemon=True
            ).start()
            os.close(asked)
            os.close(answer)
            self._requests.append(ask)
            self._replies.append(answered)

    def collect(self) -> int:
        for pipe in self._requests:
            os.write(pipe, b".")
        for pipe in self._replies:
            os.read(pipe, 1)
        return self._steps


class _Starting(Runner):
    """Opens a sampler, takes one step of each env, and closes it.

    No other is open in this process meanwhile, so each pays for all that samplers would share.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._policy = task, task.make_policy()

    def collect(self) -> int:
        task, start = self._task, time.perf_counter()
        with mps.MultiprocessingSampler(
            self._policy,
            task.env,
            n_workers=task.workers,
            n_envs=task.envs_per_worker,
            worker_class=mps.FragmentWorker,
        ) as started:
            started.obtain_samples(0, task.total_envs)
            self._details = {
                "seconds": time.perf_counter() - start,
                "bytes": memory_bytes(psutil.Process().children(recursive=True)),
            }
        return task.total_envs

    def details(self) -> dict[str, float]:
        return self._details


def _multiple(name: str, key: str, row: Row, reference: Row, at_most: float) -> Figure:
    ratios = np.divide(row.series[key], reference.series[key]).tolist()
    return Figure.of(name, ratios, unit=f"x {reference.name}", at_most=at_most, better="lower")


def _speed(task: Task) -> list[Contender]:
    return [limit(task), sampler("fragments", task), storing_vector_env(task, LIMIT)]


def _caller_cpu(task: Task) -> list[Contender]:
    return [
        Contender(_PIPES, [partial(_BarePipes, task)]),
        Contender(VECTOR_ENV, [partial(Stepping, task)]),
        sampler(PARENT, task, versus=None, runner=ParentInference),
    ]


def _caller_cpu_figures(rows: _Rows) -> list[Figure]:
    key = "parent_cpu_per_step"
    return [
        _multiple(f"{name}: the caller's CPU", key, rows[name], rows[_PIPES], at_most=2.5)
        for name in (VECTOR_ENV, PARENT)
    ]


def _start_up(task: Task) -> list[Contender]:
    # One start puts the modules' files in the page cache, and nothing else carries over.
    return [
        Contender(_ONE, [partial(_Starting, replace(task, workers=1))], warm_ups=1),
        Contender(_ALL, [partial(_Starting, task)], warm_ups=0),
    ]


def _start_up_figures(rows: _Rows) -> list[Figure]:
    many = rows[_ALL]
    return [
        _multiple("time to the first batch", "seconds", many, rows[_ONE], at_most=2),
        _multiple("memory", "bytes", many, rows[_ONE], at_most=4),
        Figure.of("all workers take", many.series["seconds"], unit="s"),
        Figure.of("all workers hold", [each / 1e6 for each in many.series["bytes"]], unit="MB"),
    ]


def many_core_workloads() -> list[Workload]:
    # The envs sleep for longer than anyone should spin, so this needs no spare cores.
    sleeping = partial(SleepingEnv, 0.004, {"x": 0.5, "lives": 3})
    return [
        on_env(
            "cheetah",
            "workers",
            "cheetah on 1, 2, 4... workers and cores",
            _speed,
            # One peer of each kind: more would crowd the picture.
            peers=(
                "EnvPool",
                "gymnasium SyncVectorEnv",
                "gymnasium AsyncVectorEnv",
                "TorchRL MultiSyncCollector",
                "PufferLib",
            ),
            same_task_as="cheetah",
            steps_per_env=64,
            sweeps=True,
        ),
        Workload(
            "caller-cpu",
            "the caller's CPU for a step of envs that sleep 4 ms, beside bare pipes",
            Task(sleeping, FixedActions, workers=32, envs_per_worker=4),
            _caller_cpu,
            _caller_cpu_figures,
            steps_per_env=40,
        ),
        Workload(
            "start-up",
            "time and memory to start the workers of a torch policy, beside one worker",
            replace(CARTPOLE, workers=16, envs_per_worker=1),
            _start_up,
            _start_up_figures,
            needs=("torch",),
            steps_per_env=1,
        ),
    ]
