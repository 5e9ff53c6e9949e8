"""Finding, for each entry of a batch, the stored step that came just before it in its env."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.nest import Array


class _Tail(NamedTuple):
    """An env's latest step: its index in the buffer, and where its episode then stood."""

    step: int
    episode_id: int
    next_step: int
    ended: bool


class Streams:
    """The latest step of each env, or of each agent in it.

    Attributes:
        mixed: Whether an env's labels have ever gone back. That shows batches from more than one
            sampler, whose labels may then match by chance.
    """

    def __init__(self) -> None:
        self._tails: dict[tuple[Hashable, ...], _Tail] = {}
        self.mixed = False

    def follow(self, batch: EpisodeBatch, lasts: Array, ended: Array, source: Hashable) -> Array:
        """The index of the step before each entry, or -1 after a gap.

        Args:
            lasts: The index of each entry's last step.
            ended: Whether that step ends its episode.
        """
        labels = batch.worker_ids, batch.env_ids, batch.agent_ids, batch.episode_ids
        columns = *labels, batch.start_steps, batch.lengths, lasts, ended
        found = []
        for worker, env, agent, episode, start, length, last, ends in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            key = source, worker, env, agent
            tail = self._tails.get(key)
            self._tails[key] = _Tail(last, episode, start + length, ends)
            if tail is None:
                found.append(-1)
                continue
            reached = tail.episode_id, tail.next_step
            self.mixed |= (episode, start) < reached
            follows = start == 0 if tail.ended else (episode, start) == reached
            found.append(tail.step if follows else -1)
        return np.array(found)

    def forget_before(self, oldest: int) -> None:
        self._tails = {key: tail for key, tail in self._tails.items() if tail.step >= oldest}

    def state_dict(self) -> dict[str, Any]:
        return {"tails": [(key, tuple(x)) for key, x in self._tails.items()], "mixed": self.mixed}

    def load(self, state: Mapping[str, Any]) -> None:
        self._tails = {key: _Tail(*tail) for key, tail in state["tails"]}
        self.mixed = state["mixed"]
