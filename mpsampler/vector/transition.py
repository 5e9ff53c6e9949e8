"""What a vector env's envs have returned, as it arrives from their workers."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from mpsampler.data.fields import Fields
from mpsampler.data.nest import Array, Nest
from mpsampler.vector import infos
from mpsampler.vector.infos import Info, InfoGroup
from mpsampler.vector.shared_arrays import SharedArrays


class Results(NamedTuple):
    """A row for each of some envs.

    Attributes:
        infos: By row. ``vector.infos`` turns them into either kind of dict.
        finals: By row, the last observation and info of an env that has already been reset.
    """

    observations: Nest
    rewards: Array
    terminations: Array
    truncations: Array
    infos: list[InfoGroup]
    finals: dict[int, tuple[Any, Info]]


#: Says which observations the caller got last.
Shown = tuple[int, dict[int, Any]]


class Transition:
    """Each env's latest results.

    Workers write observations into one of two shared buffers, while the other keeps those that
    the caller got last. So a worker that dies in the middle of a step spoils nothing.
    """

    def __init__(self, space: Space[Any], n: int, shared: SharedArrays | None) -> None:
        self._space, self._n = space, n
        self._fields = Fields(space, "observation")
        self._shared = shared is not None
        self._buffers = shared.observations if shared else ([], [])
        self._rewards = shared.rewards if shared else np.zeros(n)
        self._no_flags = np.zeros(n, bool)
        #: The buffer that workers write.
        self.buffer = 0
        # Observations that cannot be shared, by env: as they arrived, and as the caller got them.
        self._objects: dict[int, Any] = {}
        self._given_objects: dict[int, Any] = {}
        self.abandon()

    @property
    def shown(self) -> Shown:
        """Assigning an earlier value undoes a ``take_all`` whose results never arrived."""
        return self.buffer, self._given_objects

    @shown.setter
    def shown(self, earlier: Shown) -> None:
        self.buffer, self._given_objects = earlier

    def abandon(self) -> None:
        """Forget what has arrived and was not taken."""
        self._flags: dict[int, tuple[bool, bool]] = {}
        self._infos: list[InfoGroup] = []
        self._finals: dict[int, tuple[Any, Info]] = {}

    def record(self, first: int, result: Any) -> list[int]:
        """Take the result of the worker whose envs start at ``first``. Returns those that ended."""
        ends, groups, finals, unshared = result
        ended = []
        for row, terminated, truncated in ends:
            ended.append(first + row)
            self._flags[first + row] = terminated, truncated
        self._infos += groups
        for env, (last, info) in finals.items():
            self._finals[env] = self._from_bytes(last) if type(last) is bytes else last[0], info
        for env, (observation, reward) in unshared.items():
            self._objects[env], self._rewards[env] = observation, reward
        return ended

    def _from_bytes(self, data: bytes) -> Array:
        field = self._fields.flat[0]
        return np.ndarray(field.shape, field.dtype, data).copy()

    def truncate(self, env: int, why: str, *, is_reset: bool) -> None:
        """End an env's episode at the observation that the caller got last."""
        self._flags[env], self._rewards[env] = (False, True), 0.0
        self.note(env, why)
        if not is_reset:
            self._carry_over([env])
        elif self._shared:
            last = self._fields.row(self._buffers[1 - self.buffer], env)
            self._finals[env] = copy.deepcopy(last), {why: True}
        else:
            self._finals[env] = self._given_objects[env], {why: True}

    def note(self, env: int, key: str) -> None:
        self._infos += infos.as_groups({env: {key: True}})

    def _carry_over(self, envs: list[int]) -> None:
        """Have these envs show the observations that the caller got last."""
        for new, old in zip(
            self._buffers[self.buffer], self._buffers[1 - self.buffer], strict=True
        ):
            new[envs] = old[envs]
        if not self._shared:
            self._objects.update({env: self._given_objects[env] for env in envs})

    def take_all(self, moved: Collection[int], *, copied: bool = True) -> Results:
        """The results of every env. Those that have not ``moved`` keep their observations."""
        if len(moved) < self._n:
            self._carry_over(sorted(set(range(self._n)).difference(moved)))
        if self._shared:
            arrays = self._buffers[self.buffer]
            observations = self._fields.nest([a.copy() for a in arrays] if copied else arrays)
        else:
            observations, self._given_objects = self._batch(range(self._n)), dict(self._objects)
        flags = self._flag_arrays(self._flags, self._n)
        results = Results(observations, self._rewards.copy(), *flags, self._infos, self._finals)
        self.buffer = 1 - self.buffer
        self._flags, self._infos, self._finals = {}, [], {}
        return results

    def take(self, envs: list[int]) -> Results:
        """The results of these envs, while workers go on writing those of others."""
        rows = np.array(envs)
        arrays = [array.take(rows, 0) for array in self._buffers[self.buffer]]
        for kept, array in zip(self._buffers[1 - self.buffer], arrays, strict=True):
            kept[rows] = array
        observations = self._fields.nest(arrays) if self._shared else self._batch(envs)
        if not self._shared:
            self._given_objects.update({env: self._objects[env] for env in envs})
        own_infos: list[InfoGroup] = []
        if self._infos:
            by_env = infos.by_env(self._infos)
            own_infos, self._infos = infos.as_groups(_taken(by_env, envs)), infos.as_groups(by_env)
        flags = self._flag_arrays(_taken(self._flags, envs), len(envs))
        finals = _taken(self._finals, envs)
        return Results(observations, self._rewards[rows], *flags, own_infos, finals)

    def _batch(self, envs: Sequence[int]) -> Nest:
        empty: Any = create_empty_array(self._space, len(envs), np.zeros)
        return concatenate(self._space, copy.deepcopy([self._objects[env] for env in envs]), empty)

    def _flag_arrays(self, flags: dict[int, tuple[bool, bool]], n: int) -> tuple[Array, Array]:
        no_flags = self._no_flags if n == self._n else self._no_flags[:n]
        terminations, truncations = no_flags.copy(), no_flags.copy()
        for row, (terminated, truncated) in flags.items():
            terminations[row], truncations[row] = terminated, truncated
        return terminations, truncations


def _taken(by_env: dict[int, Any], envs: list[int]) -> dict[int, Any]:
    """Remove these envs' values, and return them by the envs' places in the list."""
    return {row: by_env.pop(env) for row, env in enumerate(envs) if env in by_env} if by_env else {}
