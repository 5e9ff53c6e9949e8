"""The limit: what one process can do when it stores nothing and sends nothing."""

from typing import Any

import numpy as np

from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Task

__all__ = ["BareLoop", "BareMultiAgentLoop"]


class BareLoop(Runner):
    """One worker's share of a task. A call is one batched policy call and one step of each env."""

    def __init__(self, task: Task, worker: int) -> None:
        count = task.envs_per_worker
        envs = [task.env_of(worker)() for _ in range(count)]
        first = [env.reset(seed=worker * count + row)[0] for row, env in enumerate(envs)]
        self._observations = np.array(first, envs[0].observation_space.dtype)
        self._rows = [(row, env.step, env.reset) for row, env in enumerate(envs)]
        self._get_actions = task.make_policy().get_actions

    def collect(self) -> int:
        observations = self._observations
        actions, _ = self._get_actions(observations)
        for (row, step, reset), action in zip(self._rows, actions):  # noqa: B905
            observation, _, terminated, truncated, _ = step(action)
            if terminated or truncated:
                observation, _ = reset()
            observations[row] = observation
        return len(observations)


class BareMultiAgentLoop(Runner):
    """The same for parallel PettingZoo envs whose agents all play whole episodes."""

    def __init__(self, task: Task, worker: int) -> None:
        count = task.envs_per_worker
        self._envs: list[Any] = [task.env() for _ in range(count)]
        self._agents = list(self._envs[0].possible_agents)
        first = [env.reset(seed=worker * count + row)[0] for row, env in enumerate(self._envs)]
        self._observations = np.array([seen[agent] for seen in first for agent in self._agents])
        self._get_actions = task.make_policy().get_actions

    def collect(self) -> int:
        observations, agents, row = self._observations, self._agents, 0
        actions = iter(self._get_actions(observations)[0])
        for env in self._envs:
            seen = env.step(dict(zip(agents, actions)))[0]  # noqa: B905
            if not env.agents:
                seen = env.reset()[0]
            for agent in agents:
                observations[row] = seen[agent]
                row += 1
        return len(self._envs)
