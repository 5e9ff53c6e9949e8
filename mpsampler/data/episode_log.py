"""The episodes that a trainer's batches finish, and their statistics in its results."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.metrics import EpisodeTracker
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch, entry_sums, places_of
from mpsampler.data.returns import has_ending, prefer_records, records_of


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
    by_policy: dict[str, list[float]] = defaultdict(list)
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


@dataclass
class _OpenEpisode:
    """A multi-agent episode so far. ``rewards`` is by policy id and agent."""

    episode_id: int
    length: int = 0
    idle_reward: float = 0.0
    rewards: dict[tuple[Hashable, Hashable], float] = field(default_factory=dict)
    playing: set[Hashable] = field(default_factory=set)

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

    def __init__(self, policy_id: Hashable, *, whole: bool, join_lives: bool = False) -> None:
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
        records, last = records_of(batch)[rows], entries.last_rows(batch.lengths)[rows]
        recorded, rewards = ~np.isnan(records), prefer_records(sums, records)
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
            columns = part.episode_ids, part.agent_ids, entry_sums(part), has_ending(part)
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
