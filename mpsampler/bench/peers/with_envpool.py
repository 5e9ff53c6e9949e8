"""EnvPool's own C++ envs on its threads, with the policy in the parent."""

from typing import Any

import envpool
import numpy as np

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.task import Array, Task
from mpsampler.bench.peers.base import PeerRunner, Rollout

__all__ = ["EnvPool"]


class EnvPool(PeerRunner):
    """With two ``groups``, its asynchronous mode: half the envs step while the policy acts."""

    @staticmethod
    def choices(task: Task) -> dict[str, list[Any]]:
        return {
            "groups": [1] if task.total_envs % 2 else [2, 1],
            "pool_threads": [task.workers, max(1, task.workers - 1), max(1, task.workers // 2)],
        }

    def __init__(self, task: Task, groups: int, pool_threads: int) -> None:
        if task.envpool_id not in envpool.list_all_envs():
            raise BenchError("runs only its own C++ envs, and has none for this one")
        width = task.total_envs // groups
        self._pool = envpool.make_gymnasium(
            task.envpool_id,
            num_envs=task.total_envs,
            batch_size=width,
            num_threads=pool_threads,
            seed=0,
            **task.envpool_options,
        )
        self._policy = task.make_policy()
        self.rollout = Rollout(task.spaces(), task.steps, width)
        self._pool.async_reset()
        replies = [self._pool.recv() for _ in range(groups)]
        self._waiting = [(reply[0], reply[-1]["env_id"]) for reply in replies]

    def _act(self, t: int, observations: Array, env_ids: Array) -> None:
        actions, self.rollout.agent_infos[t] = self._policy.get_actions(observations)
        # Send first, so that the threads work while the row is stored.
        self._pool.send(actions, env_ids)
        self.rollout.observations[t] = observations
        self.rollout.actions[t] = actions

    def collect(self) -> int:
        policy, rollout, waiting = self._policy, self.rollout, self._waiting
        policy.set_param_values(policy.get_param_values())
        sent = min(len(waiting), rollout.length)
        for t in range(sent):
            self._act(t, *waiting.pop(0))
        # Everything sent is received before the call ends, so no thread works after it.
        for t in range(rollout.length):
            observations, rewards, terminations, truncations, info = self._pool.recv()
            if sent < rollout.length:
                self._act(sent, observations, info["env_id"])
                sent += 1
            else:
                waiting.append((observations, info["env_id"]))
            rollout.rewards[t] = rewards
            rollout.terminations[t] = terminations
            rollout.truncations[t] = truncations
            rollout.infos[t] = info
        # The step after an episode's end is only a reset, and is numbered 0.
        return int(np.count_nonzero([info["elapsed_step"] for info in rollout.infos]))

    def close(self) -> None:
        self._pool.close()
