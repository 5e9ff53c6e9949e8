"""Evaluating many candidates, each with its own parameters, whose episodes are very uneven."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import mpsampler as mps
from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Runner, Window
from mpsampler.bench.harness.task import Array, Space, Task
from mpsampler.bench.workloads.workload import Workload

__all__ = ["population_workloads"]

_CANDIDATES = 256
_STEP_SECONDS = 50e-6
_TASKS, _ROUNDS = "parameters=", "one for each worker and call"


class Endurance(gym.Env[Array, Any]):
    """Observes its step count until the action is 1, and adds up how long its episodes last."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)
    busy_seconds = 0.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        self._began, self._step = time.perf_counter(), 0
        return np.zeros(1), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        deadline = time.perf_counter() + _STEP_SECONDS
        while (now := time.perf_counter()) < deadline:
            pass
        self._step += 1
        if action:
            self.busy_seconds += now - self._began
        return np.full(1, float(self._step)), 1.0, bool(action), False, {}


class GivesUp:
    """Its one parameter is the length of its episodes."""

    def __init__(self, *spaces: Space) -> None:
        self._length = np.ones(1)

    def get_actions(self, observations: Array) -> tuple[Array, dict[str, Any]]:
        return (observations[:, 0] + 1 >= self._length).astype(np.int64), {}

    def get_param_values(self) -> Array:
        return self._length

    def set_param_values(self, params: Array) -> None:
        self._length = params


class Population(Runner):
    """One call plays every candidate once. The longest has ``task.steps``, the shortest 1%."""

    def __init__(self, task: Task, *, as_tasks: bool) -> None:
        self._workers, self._as_tasks = task.workers, as_tasks
        lengths = np.geomspace(task.steps / 100, task.steps, _CANDIDATES).round()
        self._candidates = list(np.random.default_rng(0).permutation(lengths)[:, np.newaxis])
        self._sampler: mps.Sampler = mps.MultiprocessingSampler(
            task.make_policy(), task.env, n_workers=task.workers, seed=0, progress=False
        )

    def collect(self) -> int:
        sampler, candidates, workers = self._sampler, self._candidates, self._workers
        before = sampler.total_env_steps
        if self._as_tasks:
            sampler.obtain_episodes(len(candidates), parameters=candidates)
        else:
            for first in range(0, len(candidates), workers):
                own = candidates[first : first + workers]
                sampler.obtain_episodes(len(own), [*own, *[None] * (workers - len(own))])
        return sampler.total_env_steps - before

    def prepare(self) -> None:
        self._busy_before = sum(self._sampler.call("busy_seconds"))

    def window(self, start: float, seconds: float) -> Window:
        """A worker counts as busy only from an episode's reset to its last step."""
        window = super().window(start, seconds)
        busy = sum(self._sampler.call("busy_seconds")) - self._busy_before
        return replace(window, details={"busy": busy / (self._workers * window.seconds)})


def _contenders(task: Task) -> list[Contender]:
    return [
        Contender(_ROUNDS, [partial(Population, task, as_tasks=False)]),
        Contender(_TASKS, [partial(Population, task, as_tasks=True)], _ROUNDS),
    ]


def _figures(rows: Mapping[str, Row]) -> list[Figure]:
    busy, unit = {name: row.series["busy"] for name, row in rows.items()}, "of the workers' time"
    return [
        Figure.of(f"{_TASKS}: in episodes", busy[_TASKS], unit=unit, at_least=0.9, better="higher"),
        Figure.of(f"{_ROUNDS}: in episodes", busy[_ROUNDS], unit=unit),
    ]


def population_workloads() -> list[Workload]:
    summary = f"{_CANDIDATES} candidates, with episodes of 10 to 1,000 steps at 50 us a step"
    task = Task(Endurance, GivesUp, envs_per_worker=1, steps=1000)
    return [Workload("population", summary, task, _contenders, _figures)]
