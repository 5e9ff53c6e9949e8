"""A batch of fragments, read one step of all the envs at a time."""

from typing import Any, NamedTuple

import numpy as np

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.infos import mask_key
from mpsampler.data.nest import Array, Nest, map_nest, take


class Step(NamedTuple):
    """What every env returned from one step. The caller owns all of it."""

    observations: Nest
    rewards: Array
    terminations: Array
    truncations: Array
    infos: list[dict[str, Any]]


class Recording:
    """Equally many steps of each env. ``tick`` is the one that is read next."""

    def __init__(self, batch: EpisodeBatch) -> None:
        self._steps = steps = batch.time_major()
        self.length, self._n = steps.rewards.shape
        self.tick = 0
        self.agent_infos = steps.agent_infos
        self.first_observations = copy_row(steps.observations, 0)
        opens_env = entries.first_rows(batch.lengths) % self.length == 0
        #: Which envs begin an episode at tick 0, whether the one before ended or was abandoned.
        self.starts: Array = batch.start_steps[opens_env] == 0
        self._last_observations = batch.last_observations
        self._entries = np.repeat(np.arange(len(batch.lengths)), batch.lengths).reshape(self._n, -1)

        infos = steps.env_infos
        masks = {key: infos[mask_key(key)] for key in infos if _is_mask(infos.get(mask_key(key)))}
        keys = infos.keys() - set(map(mask_key, masks))
        self._infos = [(key, infos[key], masks.get(key)) for key in infos if key in keys]

    @property
    def exhausted(self) -> bool:
        return bool(self.tick == self.length)

    def advance(self) -> tuple[Array, Step]:
        """The actions that the envs were given at this tick, and what came of them."""
        steps, tick = self._steps, self.tick
        self.tick += 1
        terminations, truncations = steps.terminations[tick], steps.truncations[tick]
        if self.exhausted:
            observations = take(self._last_observations, self._entries[:, tick])
        else:
            observations = copy_row(steps.observations, tick + 1)
            for env in np.flatnonzero(terminations | truncations):
                last = take(self._last_observations, self._entries[env, tick])
                set_row(observations, env, last)
        rewards = steps.rewards[tick]
        step = Step(observations, rewards, terminations, truncations, self._infos_at(tick))
        return steps.actions[tick].copy(), step

    def _infos_at(self, tick: int) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{} for _ in range(self._n)]
        for key, values, mask in self._infos:
            row = values[tick].tolist() if values.ndim == 2 else values[tick].copy()
            for env in range(self._n) if mask is None else np.flatnonzero(mask[tick]):
                infos[env][key] = row[env]
        return infos


def copy_row(arrays: Nest, row: Any) -> Nest:
    """A copy, because a view that SB3 kept would hold on to the batch's shared memory."""
    return map_nest(lambda array: array[row].copy(), arrays)


def set_row(arrays: Nest, row: Any, value: Nest) -> None:
    if isinstance(arrays, dict):
        for key, array in arrays.items():
            array[row] = value[key]
    else:
        arrays[row] = value


def _is_mask(array: Array | None) -> bool:
    return array is not None and array.dtype == bool and array.ndim == 2
