"""Drawing in proportion to priorities (Schaul et al., 2016)."""

import numpy as np

from mpsampler.data.nest import Array

_BLOCK = 64


class Priorities:
    """A sum tree with two levels, which numpy walks in a few calls.

    Attributes:
        values: The priority of each slot. It is 0 for one that is empty.
        highest: The highest that any has had, which a new step gets.
    """

    def __init__(self, capacity: int) -> None:
        self._blocks = np.zeros((-(-capacity // _BLOCK), _BLOCK))
        self._sums = np.zeros(len(self._blocks))
        self.values = self._blocks.ravel()
        self.highest = 1.0

    def set(self, slots: Array, priorities: Array) -> None:
        self.values[slots] = priorities
        blocks = np.unique(slots // _BLOCK)
        self._sums[blocks] = self._blocks[blocks].sum(axis=1)
        self.highest = float(priorities.max(initial=self.highest))

    def draw(self, size: int, rng: np.random.Generator) -> Array:
        # Draws are above 0 and at most the total, so they never select a priority of 0.
        totals = self._sums.cumsum()
        blocks = totals.searchsorted((1 - rng.random(size)) * totals[-1])
        within = self._blocks[blocks].cumsum(axis=1)
        draws = (1 - rng.random((size, 1))) * within[:, -1:]
        slots: Array = blocks * _BLOCK + (within < draws).sum(axis=1)
        return slots
