"""A batch of fragments, read one step of all the envs at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.infos import mask_key
from mpsampler.data.nest import Array, Nest, map_nest
from mpsampler.integrations.sb3.worker import EPISODE_END, INFO


class Step(NamedTuple):
    """What every ``AutoresetEnv`` returned from one step. The caller owns all of it."""

    #: The rows of envs whose episodes ended are still to be filled in from their infos.
    observations: Nest
    rewards: Array
    terminations: Array
    truncations: Array
    infos: list[dict[str, bytes]]


class RecordedRollout:
    """Equally many steps of each env. ``position`` is the one that is read next."""

    def __init__(self, batch: EpisodeBatch) -> None:
        self._steps = steps = batch.time_major()
        self.length, self._n = steps.rewards.shape
        self.position = 0
        self.agent_infos = steps.agent_infos
        self.first_observations = _copy_row(steps.observations, 0)
        opens_env = entries.first_rows(batch.lengths) % self.length == 0
        #: Which envs begin an episode at once, whether the one before ended or was abandoned.
        self.starts: Array = batch.start_steps[opens_env] == 0

    @property
    def exhausted(self) -> bool:
        return bool(self.position == self.length)

    def advance(self) -> tuple[Array, Step]:
        """The actions that the envs were given at this position, and what came of them."""
        steps, t = self._steps, self.position
        self.position += 1
        if self.exhausted:
            observations = _copy_row(steps.last_observations, slice(None))
        else:
            observations = _copy_row(steps.observations, t + 1)
        infos: list[dict[str, bytes]] = [{} for _ in range(self._n)]
        for key in INFO, EPISODE_END:
            for env, packed in self._infos_at(key, t):
                infos[env][key] = packed
        ends = steps.terminations[t], steps.truncations[t]
        return steps.actions[t].copy(), Step(observations, steps.rewards[t], *ends, infos)

    def _infos_at(self, key: str, t: int) -> Iterator[tuple[int, bytes]]:
        infos = self._steps.env_infos
        if key in infos:
            mask = infos.get(mask_key(key))
            for env in range(self._n) if mask is None else np.flatnonzero(mask[t]).tolist():
                yield env, infos[key][t, env]


def _copy_row(arrays: Nest, row: int | slice) -> Nest:
    """A copy, because a view that SB3 kept would hold on to the batch's shared memory."""
    return map_nest(lambda array: array[row].copy(), arrays)
