"""Finding, for each entry of a batch, the stored step that came just before it in its env."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.nest import Array

#: An env's latest step: its index, its episode's id and steps so far, and whether that has ended.
_Tail = tuple[int, int, int, bool]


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
            step, was_in, reached, had_ended = self._tails.get(key, (-1, episode, start, False))
            self._tails[key] = last, episode, start + length, ends
            self.mixed |= (episode, start) < (was_in, reached)
            follows = start == 0 if had_ended else (episode, start) == (was_in, reached)
            found.append(step if follows else -1)
        return np.array(found)

    def forget_before(self, oldest: int) -> None:
        self._tails = {key: tail for key, tail in self._tails.items() if tail[0] >= oldest}

    def state_dict(self) -> dict[str, object]:
        return {"tails": list(self._tails.items()), "mixed": self.mixed}

    def load(self, state: Mapping[str, Any]) -> None:
        self._tails = dict(state["tails"])
        self.mixed = state["mixed"]
