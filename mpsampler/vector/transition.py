"""What a vector env's envs have returned, as it arrives from their workers."""

import copy
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from mpsampler.data.fields import Fields
from mpsampler.data.nest import Array, Nest
from mpsampler.ipc.segments import Segment
from mpsampler.vector import infos
from mpsampler.vector.env_driver import buffer_layout
from mpsampler.vector.infos import Info, InfoGroup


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


class Transition:
    """Each env's latest results.

    Workers write observations into one of two shared buffers, while the other keeps those that
    the caller got last. So a worker that dies in the middle of a step spoils nothing.
    """

    def __init__(self, space: Space[Any], n: int, segment: Segment | None) -> None:
        self._space, self._n = space, n
        self._fields = Fields(space, "observation")
        self._shared = segment is not None
        columns = [np.zeros(n)]
        if segment is not None:
            columns = buffer_layout(self._fields).columns(segment.memory, (n, 0, n))
        *observations, self._shared_rewards = columns
        half = len(observations) // 2
        self._buffers = observations[:half], observations[half:]
        #: The buffer that workers write.
        self.buffer = 0
        # Observations that cannot be shared, by env: as they arrived, and as the caller got them.
        self._objects: dict[int, Any] = {}
        self._given_objects: dict[int, Any] = {}
        self._rewards = np.zeros(n)
        self.abandon()

    def abandon(self) -> None:
        """Forget what has arrived and was not taken."""
        self._flags: dict[int, tuple[bool, bool]] = {}
        self._infos: list[InfoGroup] = []
        self._finals: dict[int, tuple[Any, Info]] = {}

    def record(self, own: range, envs: Sequence[int], result: Any) -> list[int]:
        """Take a worker's result for some of its ``own`` envs. Returns those that have ended."""
        ended = []
        if result is not None:
            ends, groups, finals, unshared = result
            for row, terminated, truncated in ends:
                ended.append(own.start + row)
                self._flags[own.start + row] = terminated, truncated
            self._infos += groups
            self._finals.update(finals)
            if unshared is not None:
                self._objects.update(unshared[0])
                self._shared_rewards[own.start : own.stop] = unshared[1] or 0.0
        rows: Any = slice(own.start, own.stop) if envs is own else envs
        self._rewards[rows] = self._shared_rewards[rows]
        return ended

    def clear_rewards(self, envs: Iterable[int]) -> None:
        for env in envs:
            self._rewards[env] = 0.0

    def truncate(self, env: int, why: str, *, is_reset: bool) -> None:
        """End an env's episode at the observation that the caller got last."""
        self._flags[env], self._rewards[env] = (False, True), 0.0
        self.note(env, why)
        if not is_reset:
            self._copy_rows([env], 1 - self.buffer)
        elif self._shared:
            last = self._fields.row(self._buffers[1 - self.buffer], env)
            self._finals[env] = copy.deepcopy(last), {why: True}
        else:
            self._finals[env] = self._given_objects[env], {why: True}

    def note(self, env: int, key: str) -> None:
        self._infos += infos.as_groups({env: {key: True}})

    def _copy_rows(self, envs: Sequence[int], source: int) -> None:
        """Copy observations from one buffer to the other."""
        for old, new in zip(self._buffers[source], self._buffers[1 - source], strict=True):
            new[envs] = old[envs]
        if not self._shared:
            given, arrived = self._given_objects, self._objects
            origin, copies = (arrived, given) if source == self.buffer else (given, arrived)
            copies.update({env: origin[env] for env in envs if env in origin})

    def take_all(self, moved: Collection[int], *, copied: bool = True) -> Results:
        """The results of every env. Those that have not ``moved`` keep their observations."""
        if len(moved) < self._n:
            self._copy_rows(sorted(set(range(self._n)).difference(moved)), 1 - self.buffer)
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
        if self._shared:
            observations = self._fields.nest([array[envs] for array in self._buffers[self.buffer]])
        else:
            observations = self._batch(envs)
        self._copy_rows(envs, self.buffer)
        by_env = infos.by_env(self._infos)

        def taken(values: dict[int, Any]) -> dict[int, Any]:
            return {row: values.pop(env) for row, env in enumerate(envs) if env in values}

        flags = self._flag_arrays(taken(self._flags), len(envs))
        own_infos, self._infos = infos.as_groups(taken(by_env)), infos.as_groups(by_env)
        return Results(observations, self._rewards[envs], *flags, own_infos, taken(self._finals))

    def _batch(self, envs: Sequence[int]) -> Nest:
        empty = create_empty_array(self._space, len(envs), np.zeros)
        return concatenate(self._space, copy.deepcopy([self._objects[env] for env in envs]), empty)

    @staticmethod
    def _flag_arrays(flags: dict[int, tuple[bool, bool]], n: int) -> tuple[Array, Array]:
        terminations, truncations = np.zeros(n, bool), np.zeros(n, bool)
        for row, (terminated, truncated) in flags.items():
            terminations[row], truncations[row] = terminated, truncated
        return terminations, truncations
