"""A replay buffer of n-step transitions, made from fragments."""

from typing import Any, NamedTuple

import numpy as np

from mpsampler import EpisodeBatch
from mpsampler.train.encoding import Array, Encoder


class _Tail(NamedTuple):
    """The last steps of a running episode, which wait for the rewards that follow them."""

    episode_id: int
    next_step: int
    features: Array
    actions: Array
    rewards: Array


class Replay:
    """Keeps the latest ``capacity`` transitions of one sampler.

    A transition's target is ``rewards + discounts * value(next_features)``. It spans ``n_step``
    steps, or as many as its episode has left; ``discounts`` is 0 only after a termination.
    """

    def __init__(self, encoder: Encoder, capacity: int, n_step: int, gamma: float) -> None:
        self._encoder, self._capacity, self._n_step, self._gamma = encoder, capacity, n_step, gamma
        self._tails: dict[tuple[int, int, Any], _Tail] = {}
        self._columns: dict[str, Array] = {}
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def __getitem__(self, rows: Any) -> dict[str, Array]:
        """Those transitions, by column. ``next_masks`` is there if the env has action masks."""
        return {name: column[: len(self)][rows] for name, column in self._columns.items()}

    def add(self, batch: EpisodeBatch) -> None:
        """Take the sampler's next batch."""
        now, following = self._encoder(batch.observations), self._encoder(batch.next_observations)
        end = 0
        for i, length in enumerate(batch.lengths.tolist()):
            rows = slice(end, end := end + length)
            steps = [now.features[rows], batch.actions[rows], batch.rewards[rows]]
            place = int(batch.worker_ids[i]), int(batch.env_ids[i]), batch.agent_ids[i]
            episode_id, start = int(batch.episode_ids[i]), int(batch.start_steps[i])
            tail = self._tails.pop(place, None)
            if tail is not None and tail[:2] == (episode_id, start):  # else it was abandoned
                steps = [np.concatenate(pair) for pair in zip(tail[2:], steps, strict=True)]
            features, actions, rewards = steps

            total, terminated = len(rewards), batch.terminations[end - 1]
            ready = total
            if not (terminated or batch.truncations[end - 1]):
                ready = max(total - self._n_step + 1, 0)
                waiting = (array[ready:].copy() for array in steps)
                self._tails[place] = _Tail(episode_id, start + length, *waiting)
            first = np.arange(ready)
            spans = np.minimum(self._n_step, total - first)
            last_rows = end - total + first + spans - 1
            powers = self._gamma ** np.arange(self._n_step)
            sums = np.convolve(rewards[::-1], powers)[:total][::-1]
            discounts = self._gamma**spans * ~batch.terminations[last_rows]
            columns = {
                "features": features[:ready],
                "actions": actions[:ready].astype(np.int64),
                "rewards": sums[:ready].astype(np.float32),
                "discounts": discounts.astype(np.float32),
                "next_features": following.features[last_rows],
            }
            if following.mask is not None:
                columns["next_masks"] = following.mask[last_rows]
            self._store(columns, ready)

    def _store(self, columns: dict[str, Array], count: int) -> None:
        kept = min(count, self._capacity)
        self._added += count
        places = np.arange(self._added - kept, self._added) % self._capacity
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = np.empty((self._capacity, *values.shape[1:]), values.dtype)
            self._columns[name][places] = values[count - kept :]
