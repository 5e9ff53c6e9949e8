"""Statistics of whole episodes, for a training loop's own logs."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.nest import Array
from mpsampler.data.returns import has_ending, prefer_records, present, records_of

__all__ = ["EpisodeTracker", "log_multitask_performance", "log_performance"]

_ALL_TASKS = "Average"
_UNNAMED_TASK = "__unnamed_task__"


def log_performance(
    itr: int, batch: EpisodeBatch, discount: float, prefix: str = "Evaluation"
) -> tuple[Array, dict[str, float]]:
    """Each episode's undiscounted return, and statistics with keys ``<prefix>/<name>``.

    The names are ``Iteration``, ``NumEpisodes``, ``AverageReturn``, ``StdReturn`` (of the
    population), ``MaxReturn``, ``MinReturn``, ``TerminationRate`` (as against truncation), and
    ``AverageDiscountedReturn``, which always uses the batch's rewards.

    ``SuccessRate`` is among them if the env infos have ``success``. An episode succeeds if any
    of its steps did.

    A return is the one that ``RecordEpisodeStatistics`` reported, if it did, and otherwise the
    sum of ``batch.rewards``. Where the two differ, ``AverageWrappedReturn`` is the mean of those
    sums, and ``RecordedRate`` the share of episodes that had a record.

    Raises:
        ValueError: If an entry is only a fragment of an episode.
    """
    outcomes = _Outcomes(batch, discount)
    return outcomes.returns, outcomes.statistics(itr, prefix, slice(None))


def log_multitask_performance(
    itr: int,
    batch: EpisodeBatch,
    discount: float,
    name_map: Mapping[Any, str] | None = None,
    log_per_task: bool = True,
) -> tuple[Array, dict[str, float]]:
    """Like ``log_performance``, for all episodes under ``Average/`` and for each task by name.

    An episode's task is its ``task_name`` info, or else its ``task_id`` info looked up in
    ``name_map``, or else ``__unnamed_task__``. A task in ``name_map`` that has no episodes gets
    a count of 0 and NaNs. An id with no name is ``Task #<id>``. The info is that of the first step
    that has it, or else of the reset. ``Average`` weighs episodes equally, not tasks.

    Raises:
        ValueError: If an entry is only a fragment of an episode.
    """
    outcomes = _Outcomes(batch, discount)
    statistics = outcomes.statistics(itr, _ALL_TASKS, slice(None))
    if log_per_task:
        for name, episodes in _episodes_by_task(batch, name_map or {}).items():
            statistics |= outcomes.statistics(itr, name, episodes)
    return outcomes.returns, statistics


class EpisodeTracker:
    """Adds up one sampler's fragments into whole episodes. It keeps a few numbers per env."""

    def __init__(self) -> None:
        # For each (worker, env): its episode's id, and each agent's length and return so far.
        self._running: dict[tuple[int, int], tuple[int, dict[Hashable, _Progress]]] = {}

    def update(self, batch: EpisodeBatch) -> tuple[Array, Array]:
        """The undiscounted returns and the lengths of the episodes that end in ``batch``.

        Pass every batch, in order. An episode is reported only if all of its steps were seen,
        so one that was abandoned, or that began before the first batch, never is. A return is
        the one that ``RecordEpisodeStatistics`` reported, if it did.
        """
        _check_type(batch)
        rows, lengths, sums = self._follow(batch, batch.returns())
        return prefer_records(sums, records_of(batch)[rows]), lengths

    def _follow(self, batch: EpisodeBatch, sums: Array) -> tuple[Array, Array, Array]:
        """The entries that end a whole episode, with its length and the total of its ``sums``."""
        finished = {}
        labels = batch.worker_ids, batch.env_ids, batch.episode_ids, batch.start_steps
        columns = (*labels, batch.lengths, sums, has_ending(batch), batch.agent_ids)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for row, (worker, env, episode_id, start, length, total, ended, agent) in enumerate(rows):
            if self._running.get((worker, env), (None,))[0] != episode_id:
                self._running[worker, env] = episode_id, {}
            agents = self._running[worker, env][1]
            before = agents.pop(agent, None)
            if start:
                if before is None or before.length != start:
                    continue
                total += before.total
            if ended:
                finished[row] = _Progress(start + length, total)
            else:
                agents[agent] = _Progress(start + length, total)
        return (
            np.array(list(finished), np.int64),
            np.array([episode.length for episode in finished.values()], np.int64),
            np.array([episode.total for episode in finished.values()], np.float64),
        )


class _Progress(NamedTuple):
    length: int
    total: float


class _Outcomes:
    """How each episode of a batch went."""

    def __init__(self, batch: EpisodeBatch, discount: float) -> None:
        _check_type(batch)
        whole = (batch.start_steps == 0) & has_ending(batch)
        if not whole.all():
            raise ValueError(
                f"{np.count_nonzero(~whole)} of the batch's {len(whole)} entries are fragments, "
                "whose returns are not those of episodes. Collect whole episodes with "
                "obtain_episodes, or add up fragments with EpisodeTracker."
            )
        sums, records = batch.returns(), records_of(batch)
        self.returns = prefer_records(sums, records)
        self._discounted = batch.returns(discount)
        self._means = {"TerminationRate": batch.terminations[entries.last_rows(batch.lengths)]}
        if "success" in batch.env_infos:
            self._means["SuccessRate"] = _successes(batch)
        if not np.array_equal(self.returns, sums, equal_nan=True):
            self._means |= {"AverageWrappedReturn": sums, "RecordedRate": ~np.isnan(records)}

    def statistics(self, itr: int, prefix: str, episodes: slice | list[int]) -> dict[str, float]:
        summaries: dict[str, tuple[Callable[[Array], SupportsFloat], Array]] = {
            "AverageDiscountedReturn": (np.mean, self._discounted),
            "AverageReturn": (np.mean, self.returns),
            "StdReturn": (np.std, self.returns),
            "MaxReturn": (np.max, self.returns),
            "MinReturn": (np.min, self.returns),
            **{name: (np.mean, values) for name, values in self._means.items()},
        }
        count = len(self.returns[episodes])
        result: dict[str, float] = {"Iteration": np.asarray(itr).item(), "NumEpisodes": count}
        for name, (summarise, values) in summaries.items():
            result[name] = float(summarise(values[episodes])) if count else math.nan
        return {f"{prefix}/{name}": value for name, value in result.items()}


def _check_type(batch: object) -> None:
    if not isinstance(batch, EpisodeBatch):
        kind = type(batch)
        raise TypeError(
            f"batch must be mpsampler's EpisodeBatch, not {kind.__module__}.{kind.__qualname__}."
        )


def _successes(batch: EpisodeBatch) -> Array:
    values = batch.env_infos["success"]
    if values.size != len(values):
        raise ValueError(f"The success info must be one flag, but has shape {values.shape[1:]}.")
    flags = values.reshape(-1).astype(bool) & present(batch.env_infos, "success")
    return np.logical_or.reduceat(flags, entries.first_rows(batch.lengths))


def _episodes_by_task(batch: EpisodeBatch, name_map: Mapping[Any, str]) -> dict[str, list[int]]:
    tasks: dict[str, list[int]] = defaultdict(list, {name: [] for name in name_map.values()})
    names, ids = _first_values(batch, "task_name"), _first_values(batch, "task_id")
    for episode, (name, task_id) in enumerate(zip(names, ids, strict=True)):
        if name is None:
            name = _UNNAMED_TASK if task_id is None else name_map.get(task_id, f"Task #{task_id}")
        tasks[str(name)].append(episode)
    if _ALL_TASKS in tasks:
        raise ValueError(f"No task can be named {_ALL_TASKS!r}, which stands for all of them.")
    return tasks


def _first_values(batch: EpisodeBatch, key: str) -> list[Hashable]:
    """Each episode's info from the first step that has it, else from its reset, else None."""
    found: list[Hashable] = [None] * len(batch.lengths)
    episodes = np.arange(len(found))
    sources = (
        (batch.episode_infos_by_episode, episodes),
        (batch.env_infos, np.repeat(episodes, batch.lengths)),
    )
    for infos, owners in sources:
        if key in infos:
            rows = np.flatnonzero(present(infos, key))
            for episode, first in zip(*np.unique(owners[rows], return_index=True), strict=True):
                value = np.asarray(infos[key][rows[first]])
                if value.size != 1:
                    raise ValueError(f"The {key} info must be one value, not {value!r}.")
                found[episode] = value.item()
    return found
