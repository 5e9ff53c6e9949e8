"""Tianshou's collector, with the policy in the parent."""

from functools import partial
from typing import Any

from tianshou.algorithm.algorithm_base import Policy as TianshouPolicy
from tianshou.data import Batch, Collector, CollectStats, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, ShmemVectorEnv, SubprocVectorEnv

from mpsampler.bench.harness.runner import Window
from mpsampler.bench.harness.task import Policy, Space, Task
from mpsampler.bench.peers.base import PeerRunner
from mpsampler.integrations.tianshou import MultiprocessingVectorEnv

__all__ = ["Tianshou"]

_VECTOR_ENVS = {cls.__name__: cls for cls in (DummyVectorEnv, ShmemVectorEnv, SubprocVectorEnv)}
_TRIAL_STEPS_PER_ENV = 16

# The first buffer compiles its functions for seconds. Do that once, before processes are forked.
VectorReplayBuffer(1, 1)


class _Adapter(TianshouPolicy):
    def __init__(self, policy: Policy, action_space: Space) -> None:
        super().__init__(action_space, action_bound_method=None)
        self._policy = policy

    def forward(self, batch: Any, state: Any = None) -> Any:
        actions, infos = self._policy.get_actions(batch.obs)
        return Batch(act=actions, policy=infos) if infos else Batch(act=actions)


class Tianshou(PeerRunner):
    @staticmethod
    def choices(task: Task) -> dict[str, list[Any]]:
        return {"vector_env": list(_VECTOR_ENVS)}

    def __init__(self, task: Task, vector_env: str) -> None:
        count = task.total_envs
        self._steps = -(-task.steps // count) * count
        self._policy = task.make_policy()
        env_fns = [task.env] * count
        is_ours = vector_env == MultiprocessingVectorEnv.__name__
        ours = partial(MultiprocessingVectorEnv, n_workers=task.workers)
        self._collector: Collector[CollectStats] = Collector(
            _Adapter(self._policy, task.spaces()[1]),
            ours(env_fns) if is_ours else _VECTOR_ENVS[vector_env](env_fns),
            VectorReplayBuffer(self._steps, count),
            raise_on_nan_in_buffer=False,
        )
        self._collector.reset()

    def collect(self) -> int:
        self._policy.set_param_values(self._policy.get_param_values())
        self._collector.reset_buffer(keep_statistics=True)
        return int(self._collector.collect(n_step=self._steps).n_collected_steps)

    def trial_window(self, start: float, seconds: float) -> Window:
        full = self._steps
        self._steps = min(full, _TRIAL_STEPS_PER_ENV * self._collector.env_num)
        window = self.window(start, seconds)
        self._steps = full
        return window

    def close(self) -> None:
        self._collector.close()
