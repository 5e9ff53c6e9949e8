"""Bringing rewards to a size at which discounted returns are near 1."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpsampler import EpisodeBatch
from mpsampler.data import entries
from mpsampler.data.nest import Array
from mpsampler.policies.filters import Moments


class RewardScale:
    """The standard deviation of the discounted sum of an episode's rewards so far, over all steps.

    This is the reward scaling of Engstrom et al., 2020, but never less than a tenth of the mean.
    Otherwise rewards that are nearly constant would be blown up.
    """

    def __init__(self) -> None:
        self._moments = Moments(0, np.zeros(()), np.zeros(()))
        self._running: dict[tuple[int, int, Any], float] = {}

    @property
    def value(self) -> float:
        """What to divide rewards by. It is 1 until there has been a reward."""
        count, mean, squares = self._moments
        return max(math.sqrt(squares / max(count, 1)), abs(float(mean)) / 10) or 1.0

    def update(self, batch: EpisodeBatch, rewards: Array, gamma: float) -> None:
        """Count the sampler's next batch, whose rewards are replaced by ``rewards``."""
        sums = entries.discounted_sums(rewards[::-1], batch.lengths[::-1], gamma)[::-1]
        envs = zip(batch.worker_ids.tolist(), batch.env_ids.tolist(), batch.agent_ids, strict=True)
        end = 0
        for env, length, start in zip(envs, batch.lengths, batch.start_steps, strict=True):
            own = sums[end : (end := end + length)]
            if start:
                own += self._running.get(env, 0.0) * gamma ** np.arange(1, length + 1)
            self._running[env] = own[-1]
        self._moments = self._moments.plus(Moments.of(sums))

    def get_state(self) -> dict[str, Any]:
        count, mean, squares = self._moments
        return {"count": count, "mean": float(mean), "squares": float(squares)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._moments = Moments(state["count"], np.array(state["mean"]), np.array(state["squares"]))
