"""Replay buffers of n-step transitions, made from fragments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mpsampler import EpisodeBatch
from mpsampler.data.nest import Array, Nest, take
from mpsampler.train import frames


class Transitions(NamedTuple):
    """A transition's target is ``rewards + discounts * value(next_observations)``.

    It spans ``n_step`` steps, or as many as its episode has left. ``discounts`` is 0 only after a
    termination.
    """

    observations: Nest
    actions: Array
    rewards: Array
    discounts: Array
    next_observations: Nest


class _Tail(NamedTuple):
    """The last steps of a running episode, which wait for the rewards that follow them.

    ``observations`` has one more row, for the observation that the episode has reached.
    """

    episode_id: int
    next_step: int
    observations: Array
    actions: Array
    rewards: Array


class Replay:
    """Keeps the latest ``capacity`` transitions of one sampler, with each frame stored once."""

    def __init__(self, capacity: int, n_step: int, gamma: float) -> None:
        self._capacity, self._n_step, self._gamma = capacity, n_step, gamma
        self._tails: dict[tuple[int, int, Any], _Tail] = {}
        self._codec: frames.FrameCodec | None = None
        self._columns: dict[str, Array] = {}
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def __getitem__(self, rows: Array | slice) -> Transitions:
        if self._codec is None:
            raise IndexError("The replay is empty.")
        found = {name: column[: len(self)][rows] for name, column in self._columns.items()}
        for name in "observations", "next_observations":
            found[name] = self._codec.join(found[name])
        return Transitions(**found)

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        """Rows, drawn with replacement."""
        return rng.integers(len(self), size=size)

    def add(self, batch: EpisodeBatch) -> Array:
        """Take the sampler's next batch. Returns the rows of the transitions that it completed."""
        codec = self._codec = self._codec or frames.FrameCodec(batch.observations)
        completed, end = [], 0
        for i, length in enumerate(batch.lengths.tolist()):
            rows = slice(end, end := end + length)
            env = int(batch.worker_ids[i]), int(batch.env_ids[i]), batch.agent_ids[i]
            episode_id, start = int(batch.episode_ids[i]), int(batch.start_steps[i])
            tail = self._tails.pop(env, None)
            if tail is None or tail[:2] != (episode_id, start):  # new, or else it was abandoned
                tail = _Tail(0, 0, np.empty((0, codec.width), object), *np.empty((2, 0), np.int64))
            known = {frame: frame for frame in tail.observations.flat}
            observations = np.concatenate(
                [
                    tail.observations[:-1],
                    codec.split(take(batch.observations, rows), known),
                    codec.split(take(batch.last_observations, slice(i, i + 1)), known),
                ]
            )
            actions = np.concatenate([tail.actions, batch.actions[rows].astype(np.int64)])
            rewards = np.concatenate([tail.rewards, batch.rewards[rows]])

            ready, terminated = len(rewards), batch.terminations[end - 1]
            if not (terminated or batch.truncations[end - 1]):
                ready = max(ready - self._n_step + 1, 0)
                waiting = (array[ready:].copy() for array in (observations, actions, rewards))
                self._tails[env] = _Tail(episode_id, start + length, *waiting)
            completed.append(self._n_steps(observations, actions, rewards, ready, terminated))
        return self._store(Transitions(*map(np.concatenate, zip(*completed, strict=True))))

    def get_state(self) -> dict[str, Any]:
        """The transitions from the oldest on. Steps that still wait for rewards are left out."""
        if self._codec is None:
            return {}
        state = {name: column[self._rows_by_age()] for name, column in self._columns.items()}
        both = np.stack([state.pop("observations"), state.pop("next_observations")])
        codec = {"example": self._codec.example, "frames_version": self._codec.version}
        return {**state, "frames": frames.pack(both), **codec}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Fill an empty replay. If it is smaller than the one saved, it keeps the latest."""
        if state:
            self._codec = frames.FrameCodec(state["example"], state.get("frames_version", 1))
            first, last = frames.unpack(state["frames"])
            self._store(
                Transitions(first, state["actions"], state["rewards"], state["discounts"], last)
            )

    def _rows_by_age(self) -> Array:
        return np.arange(self._added - len(self), self._added) % self._capacity

    def _n_steps(
        self, observations: Array, actions: Array, rewards: Array, count: int, terminated: bool
    ) -> Transitions:
        """The transitions from the first ``count`` of these consecutive steps."""
        total, first = len(rewards), np.arange(count)
        last = np.minimum(first + self._n_step, total)
        powers = self._gamma ** np.arange(min(self._n_step, total))
        sums = np.convolve(rewards[::-1], powers)[:total][::-1]
        discounts = self._gamma ** (last - first) * ~((last == total) & terminated)
        return Transitions(
            observations[:count],
            actions[:count],
            sums[:count].astype(np.float32),
            discounts.astype(np.float32),
            observations[last],
        )

    def _store(self, transitions: Transitions) -> Array:
        count = len(transitions.rewards)
        kept = min(count, self._capacity)
        self._added += count
        rows = np.arange(self._added - kept, self._added) % self._capacity
        for name, values in transitions._asdict().items():
            column = self._columns.get(name, values[:0])
            if len(column) < len(self):  # grown as needed, since a capacity may be far too large
                size = min(2 * len(self), self._capacity)
                room = np.empty((size - len(column), *values.shape[1:]), values.dtype)
                column = np.concatenate([column, room])
            column[rows] = values[count - kept :]
            self._columns[name] = column
        return rows


class PrioritizedReplay(Replay):
    """Draws transitions in proportion to ``(|error| + epsilon) ** alpha`` (Schaul et al., 2016).

    A new transition gets the highest priority so far. Priorities are summed by blocks: a sum tree
    with two levels, which numpy walks in a few calls.
    """

    _BLOCK = 64

    def __init__(
        self, capacity: int, n_step: int, gamma: float, alpha: float, epsilon: float
    ) -> None:
        super().__init__(capacity, n_step, gamma)
        self._alpha, self._epsilon = alpha, epsilon
        self._blocks = np.zeros((-(-capacity // self._BLOCK), self._BLOCK))
        self._sums = np.zeros(len(self._blocks))
        self._highest = 1.0

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        # Draws are above 0 and at most the total, so they never select a priority of 0.
        totals = self._sums[: len(self) // self._BLOCK + 1].cumsum()
        blocks = totals.searchsorted((1 - rng.random(size)) * totals[-1])
        within = self._blocks[blocks].cumsum(axis=1)
        draws = (1 - rng.random((size, 1))) * within[:, -1:]
        rows: Array = blocks * self._BLOCK + (within < draws).sum(axis=1)
        return rows

    def importance_weights(self, rows: Array, beta: float) -> Array:
        """What undoes the bias of drawing those rows, if ``beta`` is 1. The largest is 1."""
        priorities = self._blocks.ravel()[rows]
        weights: Array = (priorities.min() / priorities) ** beta
        return weights.astype(np.float32)

    def update_priorities(self, rows: Array, errors: Array) -> None:
        self._set(rows, (np.abs(errors, dtype=np.float64) + self._epsilon) ** self._alpha)

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        return state and state | {"priorities": self._blocks.ravel()[self._rows_by_age()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if "priorities" in state:
            self._set(self._rows_by_age(), state["priorities"][-self._capacity :])

    def _store(self, transitions: Transitions) -> Array:
        rows = super()._store(transitions)
        self._set(rows, np.full(len(rows), self._highest))
        return rows

    def _set(self, rows: Array, priorities: Array) -> None:
        self._blocks.ravel()[rows] = priorities
        blocks = rows // self._BLOCK
        self._sums[blocks] = self._blocks[blocks].sum(axis=1)
        self._highest = float(priorities.max(initial=self._highest))
