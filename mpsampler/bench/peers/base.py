"""What the peers have in common: their settings, and the arrays that they fill."""

from abc import abstractmethod
from typing import Any

import numpy as np

from mpsampler.bench.harness.runner import Runner, Window
from mpsampler.bench.harness.task import Space, Task

__all__ = ["PeerRunner", "Rollout", "StepLoop", "env_counts"]

_TRIAL_STEPS_PER_ENV = 8


class PeerRunner(Runner):
    """Built as ``cls(task, **settings)``, with one value for each key of ``choices``."""

    policy_in_parent = True

    @staticmethod
    def choices(task: Task) -> dict[str, list[Any]]:
        """The values worth trying for each setting, the likeliest first."""
        return {}

    def trial_window(self, start: float, seconds: float) -> Window:
        """A window that serves only to rank settings, and so may make shorter calls."""
        return self.window(start, seconds)

    @abstractmethod
    def close(self) -> None: ...


def env_counts(task: Task) -> list[int]:
    """For peers with a process for each env, which may be faster with fewer.

    None gets more envs than the task has: a wider batch speeds up every contender's policy.
    """
    counts = {task.total_envs, max(task.workers, task.total_envs // 4), task.workers}
    return sorted(counts, reverse=True)


class Rollout:
    """Time-major storage for one call, reused by the next, which is the cheapest way to keep it.

    Infos are kept as the peer hands them over. They, or the row after an episode's end, hold the
    last observations.
    """

    def __init__(self, spaces: tuple[Space, Space], steps: int, width: int) -> None:
        observation_space, action_space = spaces
        self.length = -(-steps // width)
        shape = (self.length, width)
        self.observations = np.zeros(
            shape + (observation_space.shape or ()), observation_space.dtype
        )
        self.actions = np.zeros(shape + (action_space.shape or ()), action_space.dtype)
        self.rewards = np.zeros(shape)
        self.terminations = np.zeros(shape, bool)
        self.truncations = np.zeros(shape, bool)
        self.infos: list[Any] = [None] * self.length
        self.agent_infos: list[Any] = [None] * self.length


class StepLoop(PeerRunner):
    """A peer whose call is a plain loop of steps that fills ``rollout``."""

    def __init__(self, task: Task, width: int) -> None:
        self._policy = task.make_policy()
        spaces = task.spaces()
        self.rollout = Rollout(spaces, task.steps, width)
        short = min(task.steps, _TRIAL_STEPS_PER_ENV * task.total_envs)
        self._trial_rollout = Rollout(spaces, short, width)

    def trial_window(self, start: float, seconds: float) -> Window:
        full, self.rollout = self.rollout, self._trial_rollout
        window = self.window(start, seconds)
        self.rollout = full
        return window
