"""Keeping subclasses of garage's workers from recording the wrong observations."""

import copy
import itertools
from typing import Any

from garage.sampler import DefaultWorker, VecWorker


def fix_observations(worker: Any) -> None:
    """Put a correction in front of the worker's method. Its own code still runs, all of it."""
    if isinstance(worker, VecWorker):
        step_episode = worker.step_episode

        def step_with_copies() -> Any:
            worker._observations = [
                _Copies(seen) if type(seen) is list else seen for seen in worker._observations
            ]
            return step_episode()

        worker.step_episode = step_with_copies
    elif isinstance(worker, DefaultWorker):
        collect_episode = worker.collect_episode

        def collect_with_true_ends() -> Any:
            _correct_last_observations(worker)
            return collect_episode()

        worker.collect_episode = collect_with_true_ends


class _Copies(list[Any]):
    """``VecWorker`` records a view of a row of its current observations, then overwrites it."""

    def append(self, observation: Any) -> None:
        super().append(copy.deepcopy(observation))


def _correct_last_observations(worker: Any) -> None:
    """``DefaultWorker`` and PEARL's worker end an episode on the observation before its last."""
    steps, seen, last = worker._env_steps, worker._observations, worker._last_observations
    lengths = worker._lengths
    if not (sum(lengths) == len(steps) == len(seen) and len(lengths) == len(last)):
        return  # the subclass keeps its records in a way of its own
    for episode, end in enumerate(itertools.accumulate(lengths)):
        if lengths[episode] and last[episode] is seen[end - 1]:
            # A subclass that transforms observations cannot be given a raw one.
            records_raw = lengths[episode] == 1 or seen[end - 1] is steps[end - 2].observation
            if records_raw:
                last[episode] = steps[end - 1].observation
