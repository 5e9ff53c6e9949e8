"""Adding batches up into whole episodes, and summarising those."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from mpsampler import EpisodeBatch, EpisodeTracker, MultiAgentBatch
from mpsampler.train.policy_set import DEFAULT_POLICY_ID

_EARLY_REWARD = "reward_before_first_action"


class Episode(TypedDict):
    """``reward`` is summed over agents; ``policy_rewards`` has those that acted, by policy id."""

    reward: float
    length: int
    policy_rewards: dict[str, list[float]]


@dataclass
class _Game:
    episode_id: int
    length: int = 0
    idle_reward: float = 0.0
    rewards: dict[tuple[str, Any], float] = field(default_factory=dict)
    playing: set[Any] = field(default_factory=set)

    def episode(self) -> Episode:
        by_policy = defaultdict(list)
        for (policy_id, _), reward in self.rewards.items():
            by_policy[policy_id].append(reward)
        total = sum(self.rewards.values()) + self.idle_reward
        return Episode(reward=total, length=self.length, policy_rewards=dict(by_policy))


class EpisodeLog:
    """Follows one sampler's batches. ``whole`` says that they never hold fragments."""

    def __init__(self, *, whole: bool) -> None:
        self._whole = whole
        self._tracker = EpisodeTracker()
        self._games: dict[tuple[int, int], _Game] = {}

    def update(self, batch: EpisodeBatch | MultiAgentBatch) -> list[Episode]:
        """The episodes that are now known to be over."""
        if isinstance(batch, MultiAgentBatch):
            return self._update_games(batch)
        rewards, lengths = self._tracker.update(batch)
        return [
            Episode(reward=reward, length=length, policy_rewards={DEFAULT_POLICY_ID: [reward]})
            for reward, length in zip(rewards.tolist(), lengths.tolist(), strict=True)
        ]

    def _update_games(self, batch: MultiAgentBatch) -> list[Episode]:
        entries = defaultdict(list)
        for policy_id, own in batch.items():
            ended = (own.terminations | own.truncations)[np.cumsum(own.lengths) - 1]
            rewards = own.returns() + _early_rewards(own)
            for i, episode_id in enumerate(own.episode_ids.tolist()):
                place = int(own.worker_ids[i]), int(own.env_ids[i])
                entries[episode_id].append(
                    (place, policy_id, own.agent_ids[i], rewards[i], ended[i])
                )
        # A newcomer can carry on a game whose agents have all left, so among fragments only the
        # env's next game shows that one is over.
        over = []
        games = zip(batch.episode_ids.tolist(), batch.lengths, batch.idle_rewards, strict=True)
        for episode_id, length, idle in games:
            place = entries[episode_id][0][0]
            if place in self._games and self._games[place].episode_id != episode_id:
                over.append(self._games.pop(place))
            game = self._games.setdefault(place, _Game(episode_id))
            game.length += int(length)
            game.idle_reward += float(sum(idle.values()))
            for _, policy_id, agent, reward, left in entries[episode_id]:
                key = policy_id, agent
                game.rewards[key] = game.rewards.get(key, 0.0) + float(reward)
                (game.playing.discard if left else game.playing.add)(agent)
            if self._whole:
                over.append(self._games.pop(place))
        return [game.episode() for game in over if not game.playing]


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The means and extremes of a result; NaN before any episode has ended."""
    rewards = [episode["reward"] for episode in episodes] or [math.nan]
    lengths = [float(episode["length"]) for episode in episodes] or [math.nan]
    by_policy: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for policy_id, own in episode["policy_rewards"].items():
            by_policy[policy_id] += own
    return {
        "episode_reward_mean": float(np.mean(rewards)),
        "episode_reward_min": min(rewards),
        "episode_reward_max": max(rewards),
        "episode_len_mean": float(np.mean(lengths)),
        "policy_reward_mean": {key: float(np.mean(by_policy[key])) for key in sorted(by_policy)},
    }


def _early_rewards(batch: EpisodeBatch) -> Any:
    """What agents earned before their first action, which no step holds."""
    infos = batch.episode_infos_by_episode
    if _EARLY_REWARD not in infos:
        return 0.0
    counts = (batch.start_steps == 0) & infos.get(f"_{_EARLY_REWARD}", True)
    return np.where(counts, infos[_EARLY_REWARD], 0.0)
