"""Statistics of whole episodes, for loggers, trainers and rollouts alike.

An episode's return is the one that gymnasium's ``RecordEpisodeStatistics`` put in its last info,
since wrappers above that may scale or clip the rewards. Without such a record it is the sum of
the rewards in the batch.
"""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.infos import Infos, mask_key
from mpsampler.data.multi_agent import EARLY_REWARD, AnyBatch, MultiAgentBatch, places_of
from mpsampler.data.nest import Array

__all__ = ["EpisodeTracker", "log_multitask_performance", "log_performance"]

#: The info in which ``RecordEpisodeStatistics`` and SB3's ``Monitor`` describe an episode.
RECORD = "episode"

_ALL_TASKS = "Average"
_UNNAMED_TASK = "__unnamed_task__"


def log_performance(
    itr: int, batch: EpisodeBatch, discount: float, prefix: str = "Evaluation"
) -> tuple[Array, dict[str, float]]:
    """Each episode's undiscounted return, and statistics with keys ``<prefix>/<name>``.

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
    a count of 0 and NaNs.

    Raises:
        ValueError: If an entry is only a fragment of an episode.
    """
    outcomes = _Outcomes(batch, discount)
    statistics = outcomes.statistics(itr, _ALL_TASKS, slice(None))
    if log_per_task:
        for name, episodes in _episodes_by_task(batch, name_map or {}).items():
            statistics |= outcomes.statistics(itr, name, episodes)
    return outcomes.returns, statistics


def episode_returns(batch: AnyBatch) -> Array:
    """The return of each of ``batch.episode_ids``, summed over the agents of a multi-agent env."""
    if isinstance(batch, EpisodeBatch):
        return _prefer_records(_entry_sums(batch), _records(batch))
    idle = np.array([sum(rewards.values()) for rewards in batch.idle_rewards], np.float64)
    return sum((_by_episode(batch, part, _entry_sums(part)) for part in batch.values()), idle)


def policy_returns(batch: MultiAgentBatch) -> dict[Any, Array]:
    """For each policy, what its agents earned in each episode; NaN where none of them acted."""
    return {
        policy_id: np.where(
            _by_episode(batch, part, None), _by_episode(batch, part, _entry_sums(part)), np.nan
        )
        for policy_id, part in batch.items()
    }


def _by_episode(batch: MultiAgentBatch, part: EpisodeBatch, values: Array | None) -> Array:
    """The sum of the ``values`` of each episode's entries in ``part``, or their number."""
    order = np.argsort(batch.episode_ids)
    rows = order[np.searchsorted(batch.episode_ids, part.episode_ids, sorter=order)]
    return np.bincount(rows, values, len(order))


@dataclass
class Episode:
    """A finished episode.

    Attributes:
        reward: Its return, summed over all agents.
        policy_rewards: By policy id, the return of each agent that acted.
        recorded: Whether ``reward`` is from ``RecordEpisodeStatistics``.
        custom_metrics: Numbers that a trainer's callbacks have added.
    """

    reward: float
    length: int
    policy_rewards: dict[Any, list[float]]
    episode_id: int = -1
    recorded: bool = False
    custom_metrics: dict[str, float] = field(default_factory=dict)


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The means and extremes in a trainer's result; NaN before any episode has ended."""
    rewards = [episode.reward for episode in episodes] or [math.nan]
    lengths = [float(episode.length) for episode in episodes] or [math.nan]
    by_policy: dict[Any, list[float]] = defaultdict(list)
    by_metric: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for policy_id, own in episode.policy_rewards.items():
            by_policy[policy_id] += own
        for name, value in episode.custom_metrics.items():
            by_metric[name].append(value)
    sources = {"recorded" if episode.recorded else "summed" for episode in episodes} or {"summed"}
    return {
        **_spread("episode_reward", rewards),
        "episode_reward_source": sources.pop() if len(sources) == 1 else "mixed",
        "episode_len_mean": float(np.mean(lengths)),
        "policy_reward_mean": {key: float(np.mean(by_policy[key])) for key in sorted(by_policy)},
        "custom_metrics": {
            key: value
            for name, values in by_metric.items()
            for key, value in _spread(name, values).items()
        },
    }


def _spread(name: str, values: Sequence[float]) -> dict[str, float]:
    return {
        f"{name}_mean": float(np.mean(values)),
        f"{name}_min": float(np.min(values)),
        f"{name}_max": float(np.max(values)),
    }


class EpisodeTracker:
    """Adds up one sampler's fragments into whole episodes. It keeps a few numbers per env."""

    def __init__(self) -> None:
        # For each (worker, env): its episode's id, and each agent's length and return so far.
        self._running: dict[tuple[int, int], tuple[int, dict[Any, _Progress]]] = {}

    def update(self, batch: EpisodeBatch) -> tuple[Array, Array]:
        """The undiscounted returns and the lengths of the episodes that end in ``batch``.

        Pass every batch, in order. An episode is reported only if all of its steps were seen,
        so one that was abandoned, or that began before the first batch, never is. A return is
        the one that ``RecordEpisodeStatistics`` reported, if it did.
        """
        _check_type(batch)
        rows, lengths, sums = self._follow(batch, batch.returns())
        return _prefer_records(sums, _records(batch)[rows]), lengths

    def _follow(self, batch: EpisodeBatch, sums: Array) -> tuple[Array, Array, Array]:
        """The entries that end a whole episode, with its length and the total of its ``sums``."""
        finished = {}
        labels = batch.worker_ids, batch.env_ids, batch.episode_ids, batch.start_steps
        columns = (*labels, batch.lengths, sums, _has_ending(batch), batch.agent_ids)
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


@dataclass
class _OpenEpisode:
    """A multi-agent episode so far. ``rewards`` is by policy id and agent."""

    episode_id: int
    length: int = 0
    idle_reward: float = 0.0
    rewards: dict[tuple[Any, Any], float] = field(default_factory=dict)
    playing: set[Any] = field(default_factory=set)

    def finish(self) -> Episode:
        by_policy = defaultdict(list)
        for (policy_id, _), reward in self.rewards.items():
            by_policy[policy_id].append(reward)
        total = sum(self.rewards.values()) + self.idle_reward
        return Episode(total, self.length, dict(by_policy), self.episode_id)


class EpisodeLog:
    """Follows one sampler's batches, of one agent or of several, and reports each ``Episode``.

    Args:
        policy_id: What to call the policy of a single-agent env.
        whole: Whether the batches never hold fragments.
        join_lives: Whether the env ends an entry at each lost life, as Atari wrappers do, while
            ``RecordEpisodeStatistics`` beneath them reports whole games.
    """

    def __init__(self, policy_id: Any, *, whole: bool, join_lives: bool = False) -> None:
        self._policy_id, self._whole, self._join_lives = policy_id, whole, join_lives
        self._tracker = EpisodeTracker()
        self._earlier_lives: dict[tuple[int, int], int] = defaultdict(int)
        self._open: dict[tuple[int, int], _OpenEpisode] = {}

    def update(self, batch: AnyBatch) -> list[Episode]:
        """The episodes that are now known to be over."""
        if isinstance(batch, MultiAgentBatch):
            return self._multi_agent(batch)
        return list(self._single_agent(batch))

    def _single_agent(self, batch: EpisodeBatch) -> Iterator[Episode]:
        rows, lengths, sums = self._tracker._follow(batch, batch.returns())
        records, last = _records(batch)[rows], entries.last_rows(batch.lengths)[rows]
        recorded, rewards = ~np.isnan(records), _prefer_records(sums, records)
        lost_life = np.zeros(len(rows), bool)
        if self._join_lives and "lives" in batch.env_infos:
            lost_life = batch.terminations[last] & ~recorded & (batch.env_infos["lives"][last] > 0)
        for i, row in enumerate(rows):
            place = int(batch.worker_ids[row]), int(batch.env_ids[row])
            self._earlier_lives[place] += int(lengths[i])
            if not lost_life[i]:
                reward, length = float(rewards[i]), self._earlier_lives.pop(place)
                by_policy, episode_id = {self._policy_id: [reward]}, int(batch.episode_ids[row])
                yield Episode(reward, length, by_policy, episode_id, bool(recorded[i]))

    def _multi_agent(self, batch: MultiAgentBatch) -> list[Episode]:
        agents = defaultdict(list)
        for policy_id, part in batch.items():
            columns = part.episode_ids, part.agent_ids, _entry_sums(part), _has_ending(part)
            for episode_id, *rest in zip(*(column.tolist() for column in columns), strict=True):
                agents[episode_id].append((policy_id, *rest))
        # A newcomer can carry on an episode whose agents have all left, so among fragments only
        # the env's next episode shows that one is over.
        over = []
        ids, lengths = batch.episode_ids.tolist(), batch.lengths.tolist()
        for episode_id, place, length, idle in zip(
            ids, places_of(batch), lengths, batch.idle_rewards, strict=True
        ):
            if place in self._open and self._open[place].episode_id != episode_id:
                over.append(self._open.pop(place))
            episode = self._open.setdefault(place, _OpenEpisode(episode_id))
            episode.length += length
            episode.idle_reward += float(sum(idle.values()))
            for policy_id, agent, reward, left in agents[episode_id]:
                key = policy_id, agent
                episode.rewards[key] = episode.rewards.get(key, 0.0) + reward
                (episode.playing.discard if left else episode.playing.add)(agent)
            if self._whole:
                over.append(self._open.pop(place))
        return [episode.finish() for episode in over if not episode.playing]


class _Outcomes:
    """How each episode of a batch went."""

    def __init__(self, batch: EpisodeBatch, discount: float) -> None:
        _check_type(batch)
        whole = (batch.start_steps == 0) & _has_ending(batch)
        if not whole.all():
            raise ValueError(
                f"{np.count_nonzero(~whole)} of the batch's {len(whole)} entries are fragments, "
                "whose returns are not those of episodes. Collect whole episodes with "
                "obtain_episodes, or add up fragments with EpisodeTracker."
            )
        sums, records = batch.returns(), _records(batch)
        self.returns = _prefer_records(sums, records)
        self._discounted = batch.returns(discount)
        self._means = {"TerminationRate": batch.terminations[entries.last_rows(batch.lengths)]}
        if "success" in batch.env_infos:
            self._means["SuccessRate"] = _successes(batch)
        if not np.array_equal(self.returns, sums, equal_nan=True):
            self._means |= {"AverageWrappedReturn": sums, "RecordedRate": ~np.isnan(records)}

    def statistics(self, itr: int, prefix: str, episodes: slice | list[int]) -> dict[str, float]:
        summaries: dict[str, tuple[Any, Array]] = {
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


def _has_ending(batch: EpisodeBatch) -> Array:
    ends: Array = (batch.terminations | batch.truncations)[entries.last_rows(batch.lengths)]
    return ends


def _entry_sums(batch: EpisodeBatch) -> Array:
    sums, infos = batch.returns(), batch.episode_infos_by_episode
    if EARLY_REWARD in infos:  # no step holds it, and each of an episode's fragments repeats it
        counts = (batch.start_steps == 0) & _present(infos, EARLY_REWARD)
        sums = sums + np.where(counts, infos[EARLY_REWARD], 0.0)
    return sums


def _records(batch: EpisodeBatch) -> Array:
    """The return that is recorded in each entry's last info, or NaN."""
    found = np.full(len(batch.lengths), np.nan)
    if RECORD in batch.env_infos:
        for row, record in enumerate(batch.env_infos[RECORD][entries.last_rows(batch.lengths)]):
            if (
                isinstance(record, Mapping)
                and {"r", "l"} <= set(record)
                and np.size(record["r"]) == 1
            ):
                value = np.asarray(record["r"]).item()
                found[row] = value if isinstance(value, numbers.Real) else np.nan
    return found


def _prefer_records(sums: Array, records: Array) -> Array:
    """A record that differs only by its rounding, in float32 or to six places, is not taken."""
    return np.where(np.isnan(records) | np.isclose(records, sums, 1e-5, 1e-6), sums, records)


def _successes(batch: EpisodeBatch) -> Array:
    values = batch.env_infos["success"]
    if values.size != len(values):
        raise ValueError(f"The success info must be one flag, but has shape {values.shape[1:]}.")
    flags = values.reshape(-1).astype(bool) & _present(batch.env_infos, "success")
    return np.logical_or.reduceat(flags, entries.first_rows(batch.lengths))


def _present(infos: Infos, key: str) -> Array:
    return infos.get(mask_key(key), np.ones(len(infos[key]), bool))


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


def _first_values(batch: EpisodeBatch, key: str) -> list[Any]:
    """Each episode's info from the first step that has it, else from its reset, else None."""
    found: list[Any] = [None] * len(batch.lengths)
    episodes = np.arange(len(found))
    sources = (
        (batch.episode_infos_by_episode, episodes),
        (batch.env_infos, np.repeat(episodes, batch.lengths)),
    )
    for infos, owners in sources:
        if key in infos:
            rows = np.flatnonzero(_present(infos, key))
            for episode, first in zip(*np.unique(owners[rows], return_index=True), strict=True):
                value = np.asarray(infos[key][rows[first]])
                if value.size != 1:
                    raise ValueError(f"The {key} info must be one value, not {value!r}.")
                found[episode] = value.item()
    return found
