"""``MultiprocessingVectorEnv`` as a contender, and its workloads."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

import mpsampler as mps
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.peers.trial import fastest
from mpsampler.bench.peers.with_gymnasium import Sync, VectorLoop
from mpsampler.bench.workloads.envs import SleepingEnv
from mpsampler.bench.workloads.policies import numpy_mlp
from mpsampler.bench.workloads.standard import CARTPOLE, CHEETAH, PIXELS, PONG
from mpsampler.bench.workloads.workload import Workload

__all__ = ["vector_env_workloads"]

_SYNC, _ASYNC = PEERS["gymnasium SyncVectorEnv"], PEERS["gymnasium AsyncVectorEnv"]


def _vector_env(task: Task, **options: Any) -> Any:
    workers = range(task.workers)
    env_fns = [task.env_of(worker) for worker in workers for _ in range(task.envs_per_worker)]
    return mps.MultiprocessingVectorEnv(env_fns, n_workers=task.workers, copy=False, **options)


class _Stepping(VectorLoop):
    """The loop that drives gymnasium's vector envs, with the same trial of its settings."""

    choices = staticmethod(Sync.choices)

    def __init__(self, task: Task, autoreset: str) -> None:
        mode = AutoresetMode(autoreset)
        super().__init__(task, _vector_env(task, autoreset_mode=mode), mode)


class _Synchronous(Runner):
    """One step of all envs a call. They pay 1 a step, so the rewards count the real steps."""

    def __init__(self, task: Task) -> None:
        self._envs, self._policy = _vector_env(task), task.make_policy()
        self._observations, _ = self._envs.reset(seed=0)

    def collect(self) -> int:
        actions, _ = self._policy.get_actions(self._observations)
        self._observations, rewards, *_ = self._envs.step(actions)
        return int(np.count_nonzero(rewards))


class _FirstReady(Runner):
    """One step of the first ``share`` of the envs to be ready, counted in the same way."""

    def __init__(self, task: Task, share: float) -> None:
        self._envs = _vector_env(task, batch_size=max(1, int(task.total_envs * share)))
        self._policy = task.make_policy()
        self._envs.async_reset()

    def collect(self) -> int:
        observations, rewards, _, _, info = self._envs.recv()
        self._envs.send(self._policy.get_actions(observations)[0], info["env_id"])
        return int(np.count_nonzero(rewards))


def _beside_gymnasium(target: float, task: Task, *, beat_async: bool = False) -> list[Contender]:
    reference, other = (_ASYNC, _SYNC) if beat_async else (_SYNC, _ASYNC)
    ours = partial(fastest, _Stepping, task, {})
    return [
        replace(reference.contender(task), optional=False),
        Contender("MultiprocessingVectorEnv", [ours], reference.name, target=target),
        other.contender(task, versus=reference.name),
    ]


def _first_ready(task: Task) -> list[Contender]:
    return [
        Contender("step", [partial(_Synchronous, task)]),
        Contender("recv and send", [partial(_FirstReady, task, 1 / 2)], "step", target=2.0),
        Contender("in batches of a quarter", [partial(_FirstReady, task, 1 / 4)], "step"),
    ]


def vector_env_workloads() -> list[Workload]:
    def beside_gymnasium(
        name: str, task: Task, target: float, *needs: str, beat_async: bool = False
    ) -> Workload:
        return Workload(
            f"vector-env-{name}",
            f"{name} on vector envs, with the policy in the caller",
            task,
            partial(_beside_gymnasium, target, beat_async=beat_async),
            needs=("torch", *needs),
            same_task_as=name,
        )

    return [
        beside_gymnasium("cartpole", CARTPOLE, 1.15),
        beside_gymnasium("cheetah", CHEETAH, 1.7, "mujoco"),
        beside_gymnasium("pixels", PIXELS, 1.15),
        beside_gymnasium("pong", PONG, 1.0, "ale_py", "cv2", beat_async=True),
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
