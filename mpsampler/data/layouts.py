"""A batch's steps in the orders that learners want: shuffled, padded, or by time and env."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpsampler.data import entries
from mpsampler.data.fields import to_numpy
from mpsampler.data.infos import Infos
from mpsampler.data.nest import Array, Nest, map_nest

if TYPE_CHECKING:
    from mpsampler.data.batch import EpisodeBatch


class Steps:
    """Some of a batch's steps. Each field is gathered from the batch when it is first read.

    Attributes:
        indices: Where each step is in the batch, or -1 for padding. Its shape is the first axes
            of every field. Padding is zeros, or None in an array of objects.
    """

    def __init__(self, batch: "EpisodeBatch", indices: NDArray[np.int64]) -> None:
        self._batch = batch
        self.indices = indices

    def take(self, values: Nest) -> Nest:
        """Your own arrays with a row for each of the batch's steps, in this layout."""
        return _gather(values, self.indices)

    @cached_property
    def observations(self) -> Nest:
        """What the policy saw."""
        return self.take(self._batch.observations)

    @cached_property
    def next_observations(self) -> Nest:
        """What each step returned. At an episode's end this is its real last observation."""
        ends = np.isin(self.indices, entries.last_rows(self._batch.lengths))
        following = np.where(ends | ~self.valids, -1, self.indices + 1)

        def gather(values: Array, last_values: Array) -> Array:
            result: Array = _gather(values, following)
            result = result.astype(np.result_type(values, last_values), copy=False)
            result[ends] = last_values[self._entries[ends]]
            return result

        return map_nest(gather, self._batch.observations, self._batch.last_observations)

    @cached_property
    def actions(self) -> Nest:
        """What the policy did."""
        return self.take(self._batch.actions)

    @cached_property
    def rewards(self) -> NDArray[np.float64]:
        """The rewards."""
        return np.asarray(self.take(self._batch.rewards))

    @cached_property
    def terminations(self) -> NDArray[np.bool_]:
        """Whether the env ended the episode."""
        return np.asarray(self.take(self._batch.terminations))

    @cached_property
    def truncations(self) -> NDArray[np.bool_]:
        """Whether a limit ended the episode."""
        return np.asarray(self.take(self._batch.truncations))

    @cached_property
    def step_types(self) -> NDArray[np.int8]:
        """Each step's ``StepType``."""
        return np.asarray(self.take(self._batch.step_types))

    @cached_property
    def is_first(self) -> NDArray[np.bool_]:
        """Whether the step is the first of its episode, where a recurrent state is reset."""
        batch = self._batch
        firsts = entries.first_rows(batch.lengths)[batch.start_steps == 0]
        return np.isin(self.indices, firsts)

    @cached_property
    def env_infos(self) -> Infos:
        """The env's infos."""
        return dict(self.take(self._batch.env_infos))

    @cached_property
    def agent_infos(self) -> Infos:
        """The policy's infos."""
        return dict(self.take(self._batch.agent_infos))

    @cached_property
    def valids(self) -> NDArray[np.bool_]:
        """True at real steps, and False in the padding."""
        return self.indices >= 0

    @cached_property
    def _entries(self) -> Array:
        """The entry that each step belongs to, or -1."""
        found = entries.last_rows(self._batch.lengths).searchsorted(self.indices)
        return np.where(self.valids, found, -1)


class Padded(Steps):
    """Steps with shape ``(entry, time, ...)``, and the batch's fields that have a row per entry."""

    def __init__(self, batch: "EpisodeBatch", length: int) -> None:
        super().__init__(
            batch, entries.pad(np.arange(len(batch.rewards)) + 1, batch.lengths, length) - 1
        )
        self.lengths = batch.lengths
        self.last_observations = batch.last_observations
        self.initial_states = batch.initial_states
        self.final_states = batch.final_states


class _ByTime(Steps):
    """Steps whose first axis is time."""

    @cached_property
    def last_observations(self) -> Nest:
        """What the last time step returned. It has no axis for time."""
        return _gather(self._batch.last_observations, self._entries[-1])

    @cached_property
    def initial_states(self) -> Infos:
        """The policy's recurrent state before the first time step."""
        return dict(_gather(self._batch.initial_states, self._entries[0]))

    @cached_property
    def final_states(self) -> Infos:
        """The policy's recurrent state after the last time step."""
        return dict(_gather(self._batch.final_states, self._entries[-1]))

    def advantages(
        self, values: ArrayLike, last_values: ArrayLike, discount: float, gae_lambda: float
    ) -> NDArray[np.float64]:
        """Generalised advantage estimates in the shape of ``rewards``, and 0 in the padding.

        Args:
            values: The value of each of ``observations``.
            last_values: The value of each of ``next_observations``, or of each of the batch's own
                ``last_observations``. Those of this layout's ``last_observations`` are enough
                only if no episode was truncated before the last time step.
            discount: The discount factor.
            gae_lambda: 0 gives one-step errors; 1 gives discounted returns less ``values``.
        """
        values = np.asarray(to_numpy(values), np.float64)
        if values.shape not in (self.indices.shape, (*self.indices.shape, 1)):
            raise ValueError(f"values has shape {values.shape}, but needs {self.indices.shape}.")
        last_values = self._by_entry(np.asarray(to_numpy(last_values), np.float64))
        flat = self._batch.advantages(self._flat(values), last_values, discount, gae_lambda)
        return np.asarray(self.take(flat))

    def _flat(self, values: Array) -> Array:
        flat = np.zeros(len(self._batch.rewards))
        flat[self.indices[self.valids]] = values.reshape(self.indices.shape)[self.valids]
        return flat

    def _by_entry(self, last_values: Array) -> Array:
        shape, lengths = self.indices.shape, self._batch.lengths
        if last_values.shape in (shape, (*shape, 1)):
            return self._flat(last_values)[entries.last_rows(lengths)]
        if last_values.shape not in (shape[1:], (*shape[1:], 1)):
            return last_values
        if self.truncations[:-1].any():
            raise ValueError(
                "An episode was truncated before the last time step, so its last observation "
                "needs a value too. As last_values, give the values of next_observations."
            )
        by_entry, there = np.zeros(len(lengths)), self.valids[-1]
        by_entry[self._entries[-1][there]] = last_values.reshape(shape[1:])[there]
        return by_entry


class TimeMajor(_ByTime):
    """Steps with shape ``(time, env, ...)``. The fields that the batch stores are views of it."""

    def __init__(self, batch: "EpisodeBatch") -> None:
        if any(agent is not None for agent in batch.agent_ids):
            raise ValueError(
                "time_major() has a column for each env, so it cannot hold agents. Call it on "
                "the MultiAgentBatch."
            )
        owners = np.stack([batch.worker_ids, batch.env_ids], axis=1)
        n_envs, n_steps = grid_of(owners, batch.lengths)
        super().__init__(batch, np.arange(n_envs * n_steps).reshape(n_envs, n_steps).T)

    def take(self, values: Nest) -> Nest:
        """Your own arrays with a row for each of the batch's steps, as views in this layout."""
        grid = self.indices.shape[::-1]
        return map_nest(lambda array: array.reshape(*grid, *array.shape[1:]).swapaxes(0, 1), values)


class AgentsByTime(_ByTime):
    """Steps with shape ``(time, env, agent, ...)``. ``valids`` says which agents acted.

    Attributes:
        agent_ids: The agent of each place on the third axis.
    """

    def __init__(
        self, batch: "EpisodeBatch", indices: NDArray[np.int64], agent_ids: Sequence[object]
    ) -> None:
        super().__init__(batch, indices)
        self.agent_ids = list(agent_ids)

    @cached_property
    def states(self) -> Array | None:
        """What ``record_state`` gave before each step, as ``(time, env, ...)``; else None."""
        if "state" not in self._batch.env_infos:
            return None
        return np.asarray(_gather(self._batch.env_infos["state"], self.indices.max(axis=2)))


def grid_of(owners: Array, lengths: Array) -> tuple[int, int]:
    """The number of envs, and of steps from each. ``owners`` has each fragment's worker and env."""
    is_last = np.append((owners[1:] != owners[:-1]).any(axis=1), True)
    steps = np.diff(np.cumsum(lengths)[is_last], prepend=0)
    if len(np.unique(owners, axis=0)) != len(steps):
        raise ValueError("time_major() needs each env's entries together, as one call gives.")
    if (steps != steps[0]).any():
        raise ValueError(
            f"time_major() needs equal steps from each env, but they took {steps.min()} to "
            f"{steps.max()}. FragmentWorker with quota='fixed' gives equal steps, unless a "
            "vector env spends steps on its resets: make it with autoreset_mode SAME_STEP."
        )
    return len(steps), int(steps[0])


def _gather(nest: Nest, indices: Array) -> Nest:
    padding = indices < 0

    def gather(values: Array) -> Array:
        gathered: Array = values[indices]
        if padding.any():
            gathered[padding] = None if values.dtype.hasobject else np.zeros((), values.dtype)
        return gathered

    return map_nest(gather, nest)
