"""Deciding when each of a worker's envs has met its quota."""

import itertools
from collections.abc import Iterable

from mpsampler.data.multi_agent import AnyBatch, places_of
from mpsampler.pool.context import NEVER, WorkerContext
from mpsampler.pool.protocol import Quota, Reset


class QuotaTracker:
    """Counts a quota down, for every kind of worker."""

    def __init__(self, quota: Quota, context: WorkerContext) -> None:
        self.quota = quota
        self.fragment = quota.unit == "fragment"
        #: The envs that have work left.
        self.rows = list(itertools.compress(itertools.count(), quota.amounts))
        #: A fragment is not complete before it has this many steps.
        self.least_steps = (0 if quota.total else sum(quota.amounts)) if self.fragment else NEVER
        self.remaining = list(quota.amounts)
        self._context = context

    def next_episode(self, row: int) -> tuple[int, Reset] | None:
        """The seed of the env's next episode and the arguments of its reset, if prescribed.

        Call it just before the reset: an update that has waited for that is applied now.
        """
        if self._context.before_reset is not None:
            self._context.before_reset(row)
        seeds, resets, index = self.quota.seeds, self.quota.resets, -self.remaining[row]
        if seeds is None:
            return None
        return seeds[row][index], resets[row][index] if resets else (None, None)

    def end_episodes(self, lengths: Iterable[tuple[int, int]]) -> None:
        """Count whole episodes, by row and length. An env that has had enough leaves ``rows``."""
        quota, remaining, some_leave = self.quota, self.remaining, False
        for row, length in lengths:
            if quota.total:
                remaining[row] *= self._context.steps_of_all_workers() < quota.total
            else:
                remaining[row] -= length if quota.unit == "steps" else 1
            some_leave |= remaining[row] <= 0
        if some_leave:
            self.rows = [row for row in self.rows if remaining[row] > 0]

    def fragment_is_complete(self, ticks: int, steps: int) -> bool:
        if not self.quota.total:
            return steps >= self.least_steps
        at_multiple = ticks % self.quota.amounts[self.rows[0]] == 0
        return at_multiple and self._context.steps_of_all_workers() >= self.quota.total

    def next_round(self) -> Quota:
        """For a worker that is run by its ``rollout``: one fragment, or an episode of each env."""
        if self.fragment:
            return Quota("fragment", self.quota.amounts)
        amounts = tuple(int(left > 0) for left in self.remaining)
        if self.quota.seeds is None:
            return Quota("episodes", amounts)
        starts = [self.next_episode(row) if on else None for row, on in enumerate(amounts)]
        seeds = tuple([start[0]] if start else [] for start in starts)
        resets = tuple([start[1]] if start else [] for start in starts)
        return Quota("episodes", amounts, 0, seeds, self.quota.resets and resets)

    def end_round(self, batch: AnyBatch, steps: int) -> bool:
        """Count such a rollout, which brings the steps to ``steps``. True if the quota is met."""
        if self.quota.total:
            return self._context.steps_of_all_workers() >= self.quota.total
        if self.fragment:
            return steps >= self.least_steps
        rows = [row for _, row in places_of(batch)]
        if not set(rows) <= set(self.rows):
            raise ValueError(
                "rollout() returned entries whose env_ids name envs that were not asked to run. "
                "Pass env_ids on when you rebuild a batch."
            )
        self.end_episodes(zip(rows, batch.lengths.tolist(), strict=True))
        if self.quota.unit == "episodes" and min(self.remaining) < 0:
            raise ValueError("rollout() returned more episodes than the exact number asked for.")
        return not self.rows
