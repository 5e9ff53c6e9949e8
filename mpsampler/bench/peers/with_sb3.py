"""Stable-Baselines3's vector envs, with the policy in the parent."""

from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers.base import StepLoop, env_counts
from mpsampler.ipc.system.host import START_METHOD

__all__ = ["Dummy", "Subproc"]


class _VecEnvLoop(StepLoop):
    def __init__(self, task: Task, envs: VecEnv) -> None:
        super().__init__(task, envs.num_envs)
        self._envs = envs
        self._observations = envs.reset()

    def collect(self) -> int:
        policy, step, rollout = self._policy, self._envs.step, self.rollout
        policy.set_param_values(policy.get_param_values())
        observations = self._observations
        for t in range(rollout.length):
            rollout.observations[t] = observations
            actions, rollout.agent_infos[t] = policy.get_actions(observations)
            rollout.actions[t] = actions
            observations, rollout.rewards[t], rollout.terminations[t], rollout.infos[t] = step(
                actions
            )
        self._observations = observations
        # A VecEnv has one flag for both kinds of ending, and tells them apart in the info.
        rollout.truncations[:] = False
        for t, env in zip(*rollout.terminations.nonzero(), strict=True):
            rollout.truncations[t, env] = rollout.infos[t][env]["TimeLimit.truncated"]
        rollout.terminations &= ~rollout.truncations
        return rollout.rewards.size

    def close(self) -> None:
        self._envs.close()


class Dummy(_VecEnvLoop):
    def __init__(self, task: Task) -> None:
        super().__init__(task, DummyVecEnv([task.env] * task.total_envs))


class Subproc(_VecEnvLoop):
    @staticmethod
    def choices(task: Task) -> dict[str, list[Any]]:
        return {"envs": env_counts(task)}

    def __init__(self, task: Task, envs: int) -> None:
        super().__init__(task, SubprocVecEnv([task.env] * envs, start_method=START_METHOD))
