"""Which of the episodes that were asked for a batch has, and why it lacks the others."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mpsampler.errors import WorkerError


class Outcomes:
    """A base of both kinds of batch. Batches that are split off or joined have no failures."""

    lengths: NDArray[np.int64]
    _failures: dict[int, WorkerError] | None = None

    @property
    def failures(self) -> dict[int, WorkerError]:
        """By index, the error of each episode that ``obtain_episodes`` has skipped."""
        return dict(self._failures or {})

    @failures.setter
    def failures(self, failures: Mapping[int, WorkerError]) -> None:
        if failures or self._failures:
            self._failures = dict(sorted(failures.items()))

    @property
    def episode_indices(self) -> NDArray[np.int64]:
        """For each of ``lengths``, which of the episodes of ``obtain_episodes`` it is."""
        failed = list(self.failures)
        return np.delete(np.arange(len(self.lengths) + len(failed)), failed)
