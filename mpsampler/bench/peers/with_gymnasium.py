"""gymnasium's vector envs, with the policy in the parent."""

import inspect
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers.base import StepLoop, env_counts
from mpsampler.ipc.system.host import START_METHOD

__all__ = ["Async", "Sync", "VectorLoop"]

_AUTORESETS = [AutoresetMode.SAME_STEP.value, AutoresetMode.NEXT_STEP.value]


class VectorLoop(StepLoop):
    def __init__(self, task: Task, envs: Any, mode: AutoresetMode) -> None:
        super().__init__(task, envs.num_envs)
        self._envs, self._mode = envs, mode
        self._observations, _ = envs.reset()  # with a seed, each Atari env would load its ROM again
        self._resets_owed = 0

    def collect(self) -> int:
        policy, step, rollout = self._policy, self._envs.step, self.rollout
        policy.set_param_values(policy.get_param_values())
        observations = self._observations
        for t in range(rollout.length):
            rollout.observations[t] = observations
            actions, rollout.agent_infos[t] = policy.get_actions(observations)
            rollout.actions[t] = actions
            (
                observations,
                rollout.rewards[t],
                rollout.terminations[t],
                rollout.truncations[t],
                rollout.infos[t],
            ) = step(actions)
        self._observations = observations
        if self._mode is AutoresetMode.SAME_STEP:
            return rollout.rewards.size
        # The row after an episode's end is only a reset, and may fall in the next call.
        ends = rollout.terminations | rollout.truncations
        resets = self._resets_owed + np.count_nonzero(ends[:-1])
        self._resets_owed = int(np.count_nonzero(ends[-1]))
        return int(ends.size - resets)

    def close(self) -> None:
        self._envs.close()


class Sync(VectorLoop):
    @staticmethod
    def choices(task: Task) -> dict[str, list[Any]]:
        return {"autoreset": _AUTORESETS}

    def __init__(self, task: Task, autoreset: str) -> None:
        mode = AutoresetMode(autoreset)
        vector = SyncVectorEnv([task.env] * task.total_envs, copy=False, autoreset_mode=mode)
        super().__init__(task, vector, mode)


class Async(VectorLoop):
    @staticmethod
    def choices(task: Task) -> dict[str, list[Any]]:
        choices: dict[str, list[Any]] = {
            "envs": env_counts(task),
            "shared_memory": [True, False],
            "autoreset": _AUTORESETS,
        }
        if "max_concurrency" in inspect.signature(AsyncVectorEnv).parameters:
            choices["max_concurrency"] = [None, task.workers]
        return choices

    def __init__(self, task: Task, envs: int, autoreset: str, **options: Any) -> None:
        mode = AutoresetMode(autoreset)
        vector = AsyncVectorEnv(
            [task.env] * envs, copy=False, context=START_METHOD, autoreset_mode=mode, **options
        )
        super().__init__(task, vector, mode)
