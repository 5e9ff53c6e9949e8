"""The batch of a multi-agent env."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch, in_env_order
from mpsampler.data.layouts import AgentsByTime, grid_of

FORMAT_VERSION = 1
#: In an entry's episode infos: what its agent earned before there was an action to credit.
EARLY_REWARD = "reward_before_first_action"
#: In an entry's episode infos: how many steps its env's episode had taken when its agent joined.
JOINED_AT = "joined_at_step"


class MultiAgentBatch(Mapping[Any, EpisodeBatch]):
    """For each policy that acted, an ``EpisodeBatch`` with one entry per agent and episode.

    Attributes:
        episode_ids: The env episodes, or fragments of them, in (worker, env, time) order. The
            entries of one episode's agents carry its id in their own ``episode_ids``.
        lengths: The env steps that each of those took in this batch.
        idle_rewards: For each of those, a dict with the reward of any agent that left without
            ever acting, and so has no entry.
    """

    def __init__(
        self,
        batches: Mapping[Any, EpisodeBatch],
        episode_ids: ArrayLike,
        lengths: ArrayLike,
        idle_rewards: Sequence[dict[Any, float]] | None = None,
    ) -> None:
        self._batches: dict[Any, EpisodeBatch] = dict(batches)
        self.episode_ids: NDArray[np.int64] = np.asarray(episode_ids, np.int64)
        self.lengths: NDArray[np.int64] = np.asarray(lengths, np.int64)
        self.idle_rewards: list[dict[Any, float]] = list(idle_rewards or [{} for _ in self.lengths])

    def __getitem__(self, policy_id: Any) -> EpisodeBatch:
        return self._batches[policy_id]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def env_steps(self) -> int:
        """Steps of the envs: one for all agents' actions, or in a turn-based game for each."""
        return int(self.lengths.sum())

    @property
    def nbytes(self) -> int:
        """The size of all the policies' batches."""
        return sum(batch.nbytes for batch in self.values())

    @classmethod
    def concatenate(cls, *batches: "MultiAgentBatch") -> "MultiAgentBatch":
        """For each policy, its entries from all ``batches`` in order."""
        if not batches:
            raise ValueError("There are no batches to concatenate.")
        joined = {
            policy_id: EpisodeBatch.concatenate(*(b[policy_id] for b in batches if policy_id in b))
            for policy_id in dict.fromkeys(policy_id for batch in batches for policy_id in batch)
        }
        ids = np.concatenate([batch.episode_ids for batch in batches])
        idle = [rewards for batch in batches for rewards in batch.idle_rewards]
        return cls(joined, ids, np.concatenate([batch.lengths for batch in batches]), idle)

    def time_major(self, agent_ids: Sequence[Any] | None = None) -> AgentsByTime:
        """The steps of a parallel env with shape ``(time, env, agent, ...)``.

        Args:
            agent_ids: The agents to lay side by side, whichever policies played them. They need
                spaces of the same shapes. By default they are all that acted, sorted. If one
                may sit out a whole batch, give the env's ``possible_agents``.

        Raises:
            ValueError: If the envs took unequal steps, or the agents took turns.
        """
        n_envs, n_steps = grid_of(np.array(places_of(self)), self.lengths)
        acted = {agent for batch in self.values() for agent in batch.agent_ids}
        if agent_ids is None:
            agent_ids = sorted(acted, key=lambda agent: (type(agent).__name__, agent))
        columns = {agent: column for column, agent in enumerate(agent_ids)}
        if len(columns) != len(agent_ids) or acted.isdisjoint(columns):
            raise ValueError(f"agent_ids must be distinct, and have one of {acted}.")
        indices = np.full((n_envs * n_steps, len(columns)), -1)
        parts, row = [], 0
        for batch, firsts in zip(self.values(), self._first_env_steps(), strict=True):
            if columns.keys().isdisjoint(batch.agent_ids):
                continue
            parts.append(batch)
            for agent, first, length in zip(batch.agent_ids, firsts, batch.lengths, strict=True):
                if agent in columns:
                    indices[first : first + length, columns[agent]] = row + np.arange(length)
                row += length
        try:
            joined = EpisodeBatch.concatenate(*parts)
        except ValueError as error:
            raise ValueError(f"{error}. Give the agent_ids of agents that are alike.") from None
        return AgentsByTime(joined, indices.reshape(n_envs, n_steps, -1).swapaxes(0, 1), agent_ids)

    def _first_env_steps(self) -> list[NDArray[np.int64]]:
        """For each policy, where its entries start among all the env steps of this batch."""
        fragments = {episode: index for index, episode in enumerate(self.episode_ids.tolist())}
        own, times = [], []
        for batch in self.values():
            own.append(np.array([fragments[episode] for episode in batch.episode_ids.tolist()]))
            joined_at = batch.episode_infos_by_episode.get(JOINED_AT)
            if joined_at is not None:
                times.append(joined_at + batch.start_steps)
            elif (batch.lengths == self.lengths[own[-1]]).all():
                times.append(np.zeros_like(batch.lengths))
            else:
                raise ValueError(
                    "time_major() needs a parallel env, and this batch does not say when its "
                    f"agents joined: it lacks the episode info {JOINED_AT!r}."
                )
        # Some agent acts at every step, so a fragment starts with the earliest of its entries.
        origins = np.full(len(self.lengths), np.iinfo(np.int64).max)
        np.minimum.at(origins, np.concatenate(own), np.concatenate(times))
        shifts = entries.first_rows(self.lengths) - origins
        firsts = [time + shifts[fragment] for time, fragment in zip(times, own, strict=True)]
        lengths = np.concatenate([batch.lengths for batch in self.values()])
        acting = np.repeat(np.concatenate(firsts), lengths) + entries.offsets(lengths)
        if not np.array_equal(np.unique(acting), np.arange(self.env_steps)):
            raise ValueError("time_major() needs a parallel env, but these agents took turns.")
        return firsts

    def __repr__(self) -> str:
        steps = {policy_id: len(batch.rewards) for policy_id, batch in self.items()}
        return f"<MultiAgentBatch of {self.env_steps} env steps; agent steps: {steps}>"

    def __getstate__(self) -> tuple[Any, ...]:
        return FORMAT_VERSION, self._batches, self.episode_ids, self.lengths, self.idle_rewards

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] > FORMAT_VERSION:
            raise ValueError(f"This batch has format version {state[0]}. Upgrade mpsampler.")
        _, self._batches, self.episode_ids, self.lengths, self.idle_rewards = state


AnyBatch = EpisodeBatch | MultiAgentBatch

#: What a sampler returns: by default an ``EpisodeBatch``.
if TYPE_CHECKING:
    import typing_extensions

    BatchT = typing_extensions.TypeVar("BatchT", bound=AnyBatch, default=EpisodeBatch)
else:
    BatchT = TypeVar("BatchT", bound=AnyBatch)


def policy_batches(batch: AnyBatch) -> list[EpisodeBatch]:
    return [batch] if isinstance(batch, EpisodeBatch) else list(batch.values())


def env_steps_of(batch: AnyBatch) -> int:
    return len(batch.rewards) if isinstance(batch, EpisodeBatch) else batch.env_steps


def places_of(batch: AnyBatch) -> list[tuple[int, int]]:
    """The worker and the env of each of ``batch.episode_ids``."""
    places = {
        episode: (worker, env)
        for part in policy_batches(batch)
        for episode, worker, env in np.c_[part.episode_ids, part.worker_ids, part.env_ids].tolist()
    }
    return [places[episode] for episode in batch.episode_ids.tolist()]


def join_rounds(batches: list[Any]) -> Any:
    """One batch, in (worker, env, time) order, from several rounds of collecting in one call."""
    joined = type(batches[0]).concatenate(*batches)
    if isinstance(joined, EpisodeBatch):
        return in_env_order(joined)
    lengths: Counter[tuple[tuple[int, int], int]] = Counter()
    keys = zip(places_of(joined), joined.episode_ids.tolist(), strict=True)
    idle: dict[Any, dict[Any, float]] = {}
    for key, length, rewards in zip(
        keys, joined.lengths.tolist(), joined.idle_rewards, strict=True
    ):
        idle.setdefault(key, {}).update(rewards)
        lengths[key] += length
    order = sorted(lengths)
    return MultiAgentBatch(
        {policy_id: in_env_order(batch) for policy_id, batch in joined.items()},
        [episode for _, episode in order],
        [lengths[key] for key in order],
        [idle[key] for key in order],
    )
