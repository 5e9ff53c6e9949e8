"""``MultiprocessingVectorEnv`` as a contender, and its workloads."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import mpsampler as mps
from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Array, Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.peers.trial import fastest
from mpsampler.bench.peers.with_gymnasium import Sync, VectorLoop
from mpsampler.bench.workloads.envs import SleepingEnv
from mpsampler.bench.workloads.policies import FixedActions, numpy_mlp
from mpsampler.bench.workloads.standard import ENVS, on_env
from mpsampler.bench.workloads.workload import VECTOR_ENV, Workload
from mpsampler.ipc.system.host import START_METHOD

__all__ = ["Receiving", "Stepping", "storing_vector_env", "vector_env_workloads"]

_SYNC, _ASYNC = PEERS["gymnasium SyncVectorEnv"], PEERS["gymnasium AsyncVectorEnv"]


def _vector_env(task: Task, **options: Any) -> Any:
    workers = range(task.workers)
    env_fns = [task.env_of(worker) for worker in workers for _ in range(task.envs_per_worker)]
    return mps.MultiprocessingVectorEnv(env_fns, n_workers=task.workers, **options)


class _Storing(VectorLoop):
    """The loop that drives gymnasium's vector envs, with the same trial of its settings."""

    choices = staticmethod(Sync.choices)

    def __init__(self, task: Task, autoreset: str) -> None:
        mode = AutoresetMode(autoreset)
        super().__init__(task, _vector_env(task, copy=False, autoreset_mode=mode), mode)


def _real_steps(terminations: Array, truncations: Array) -> int:
    """The row after an episode's end is only a reset, so each end takes one step off."""
    return len(terminations) - int(np.count_nonzero(terminations | truncations))


class Stepping(Runner):
    """One step of all envs a call, on the vector env that ``make`` builds. It stores nothing."""

    def __init__(self, task: Task, make: Callable[[Task], Any] = _vector_env) -> None:
        self._envs, self._policy = make(task), task.make_policy()
        self._observations, _ = self._envs.reset(seed=0)

    def collect(self) -> int:
        actions, _ = self._policy.get_actions(self._observations)
        self._observations, _, terminations, truncations, _ = self._envs.step(actions)
        return _real_steps(terminations, truncations)


class Receiving(Runner):
    """One step of the first ``share`` of the envs to be ready."""

    def __init__(self, task: Task, share: float) -> None:
        self._envs = _vector_env(task, batch_size=max(1, int(task.total_envs * share)))
        self._policy = task.make_policy()
        self._envs.async_reset()

    def collect(self) -> int:
        observations, _, terminations, truncations, info = self._envs.recv()
        self._envs.send(self._policy.get_actions(observations)[0], info["env_id"])
        return _real_steps(terminations, truncations)


def storing_vector_env(task: Task, versus: str, target: float | None = None) -> Contender:
    return Contender(VECTOR_ENV, [partial(fastest, _Storing, task, {})], versus, target=target)


def _beside_gymnasium(target: float, task: Task, *, beat_async: bool = False) -> list[Contender]:
    reference, other = (_ASYNC, _SYNC) if beat_async else (_SYNC, _ASYNC)
    return [
        replace(reference.contender(task), optional=False),
        storing_vector_env(task, reference.name, target),
        other.contender(task, versus=reference.name),
    ]


def _first_ready(task: Task) -> list[Contender]:
    return [
        Contender("step", [partial(Stepping, task)]),
        Contender("recv and send", [partial(Receiving, task, 1 / 2)], "step", target=2.0),
        Contender("in batches of a quarter", [partial(Receiving, task, 1 / 4)], "step"),
    ]


def _gymnasium(kind: Callable[..., Any], task: Task) -> Any:
    return kind([task.env] * task.total_envs)


def _busy(task: Task) -> list[Contender]:
    def peer(name: str, kind: Callable[..., Any]) -> Contender:
        return Contender(name, [partial(Stepping, task, partial(_gymnasium, kind))], peer=True)

    return [
        Contender(VECTOR_ENV, [partial(Stepping, task)]),
        peer(_SYNC.name, SyncVectorEnv),
        peer(_ASYNC.name, partial(AsyncVectorEnv, context=START_METHOD)),
    ]


def _busy_figures(target: float, rows: Mapping[str, Row]) -> list[Figure]:
    faster = max(rows[_SYNC.name].rates, rows[_ASYNC.name].rates, key=statistics.median)
    ratios = np.divide(rows[VECTOR_ENV].rates, faster).tolist()
    unit = "x the faster of gymnasium's two"
    return [Figure.of(VECTOR_ENV, ratios, unit=unit, at_least=target, better="higher")]


def vector_env_workloads() -> list[Workload]:
    def beside_gymnasium(env: str, target: float, *, beat_async: bool = False) -> Workload:
        return on_env(
            env,
            f"vector-env-{env}",
            f"{env} on vector envs, with the policy in the caller",
            partial(_beside_gymnasium, target, beat_async=beat_async),
            same_task_as=env,
        )

    def busy(env: str, target: float) -> Workload:
        return Workload(
            f"busy-{env}",
            f"{env} with fixed actions, while other programs keep every core busy",
            replace(ENVS[env].task, policy=FixedActions),
            _busy,
            partial(_busy_figures, target),
            needs=ENVS[env].needs,
            steps_per_env=1,
            busy=True,
        )

    return [
        beside_gymnasium("cartpole", 1.15),
        beside_gymnasium("cheetah", 1.7),
        beside_gymnasium("pixels", 1.15),
        beside_gymnasium("pong", 1.0, beat_async=True),
        busy("cartpole", 0.4),
        busy("cheetah", 0.8),
        Workload(
            "first-ready",
            "a vector env whose envs sleep 1 ms a step, and one of them 4 ms",
            Task(
                SleepingEnv,
                numpy_mlp,
                workers=8,
                envs_per_worker=1,
                first_env=partial(SleepingEnv, 0.004),
            ),
            _first_ready,
            steps_per_env=1,
        ),
    ]
