"""The workload in which many envs wait side by side, for uneven times."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.task import Array, Task
from mpsampler.bench.workloads.policies import numpy_mlp
from mpsampler.bench.workloads.sampling import Sampling
from mpsampler.bench.workloads.workload import PARENT, Workload, sampler

__all__ = ["waiting_workloads"]

_Step = tuple[Array, float, bool, bool, dict[str, Any]]

_LENGTH, _MEDIAN_SECONDS, _SPREAD = 10, 0.05, 0.8


class _Tool(gymnasium.Env[Array, int]):
    """Each step waits for a log-normal time, which is also its reward."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (4,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, **_: object) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._waits = (_MEDIAN_SECONDS * self.np_random.lognormal(0, _SPREAD, _LENGTH)).tolist()
        return np.zeros(4, np.float32), {}

    def step(self, action: int) -> _Step:
        time.sleep(self._waits[-1])
        return self._result()

    def _result(self) -> _Step:
        return np.zeros(4, np.float32), self._waits.pop(), not self._waits, False, {}


class _AsyncTool(_Tool):
    async def step(self, action: int) -> _Step:  # type: ignore[override]
        await asyncio.sleep(self._waits[-1])
        return self._result()


class _EpisodeEach(Sampling):
    """Times each call against the sum of the waits that its slowest episode asked for."""

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, fragments=False, concurrent_envs=True, **options)
        self._episodes = task.total_envs

    def collect(self) -> int:
        started = time.perf_counter()
        self._batch = batch = self._sampler.obtain_episodes(self._episodes)
        self._stretch = (time.perf_counter() - started) / float(batch.returns().max())
        return len(batch.rewards)

    def details(self) -> dict[str, float]:
        return {**super().details(), "stretch": self._stretch}


def _contenders(task: Task) -> list[Contender]:
    return [
        sampler(name + where, own, versus=None, runner=_EpisodeEach, inference=inference)
        for name, own in [("threads", task), ("event loop", replace(task, env=_AsyncTool))]
        for where, inference in [("", "workers"), (f", {PARENT}", "parent")]
    ]


def _figures(rows: Mapping[str, Row]) -> list[Figure]:
    unit = "x the slowest episode's own time"
    return [
        Figure.of(name, row.series["stretch"], unit=unit, at_most=1.3, better="lower")
        for name, row in rows.items()
    ]


def waiting_workloads() -> list[Workload]:
    summary = f"an episode of {_LENGTH} steps from each env, whose steps wait for uneven times"
    task = Task(_Tool, numpy_mlp, workers=2, envs_per_worker=128)
    return [Workload("waiting", summary, task, _contenders, _figures, steps_per_env=_LENGTH)]
