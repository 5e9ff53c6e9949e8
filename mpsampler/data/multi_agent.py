"""The batch of a multi-agent env."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch, in_env_order
from mpsampler.data.infos import mask_of
from mpsampler.data.layouts import AgentsByTime, grid_of
from mpsampler.data.outcomes import Outcomes

FORMAT_VERSION = 2  # added idle_policies and failures
#: In an entry's episode infos: what its agent earned before there was an action to credit.
EARLY_REWARD = "reward_before_first_action"
#: In an entry's episode infos: how many steps its env's episode had taken when its agent joined.
JOINED_AT = "joined_at_step"
#: In an entry's episode infos: its agent sat out a step, in an env where several may act at once.
SAT_OUT = "sat_out_a_step"


class MultiAgentBatch(Outcomes, Mapping[Any, EpisodeBatch]):
    """For each policy that acted, an ``EpisodeBatch`` with one entry per agent and episode.

    Attributes:
        episode_ids: The env episodes, or fragments of them, in (worker, env, time) order. The
            entries of one episode's agents carry its id in their own ``episode_ids``.
        lengths: The env steps that each of those took in this batch.
        idle_rewards: For each of those, a dict with the reward of any agent that left without
            ever acting, and so has no entry.
        idle_policies: Likewise, the id of the policy that would have played such an agent.
    """

    def __init__(
        self,
        batches: Mapping[Any, EpisodeBatch],
        episode_ids: ArrayLike,
        lengths: ArrayLike,
        idle_rewards: Sequence[dict[Any, float]] | None = None,
        idle_policies: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        self._batches: dict[Hashable, EpisodeBatch] = dict(batches)
        self.episode_ids: NDArray[np.int64] = np.asarray(episode_ids, np.int64)
        self.lengths: NDArray[np.int64] = np.asarray(lengths, np.int64)
        self.idle_rewards: list[dict[Any, float]] = list(idle_rewards or [{} for _ in self.lengths])
        self.idle_policies: list[dict[Any, Any]] = list(idle_policies or [{} for _ in self.lengths])

    def __getitem__(self, policy_id: Hashable) -> EpisodeBatch:
        return self._batches[policy_id]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def env_steps(self) -> int:
        """The envs' steps. One is an action by all agents, or a move in a turn-based game."""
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
        policies = [own for batch in batches for own in batch.idle_policies]
        lengths = np.concatenate([batch.lengths for batch in batches])
        return cls(joined, ids, lengths, idle, policies)

    def results(self) -> list[dict[Any, tuple[Any, float]]]:
        """For each of ``episode_ids``, a dict from its agents to their policy id and return.

        A return is all that the agent earned in this batch, even before its first action or
        without any. So for fragments, concatenate the batches first: each of an episode's
        fragments then shows the sum. An agent that never acted has the policy id None in a
        stored batch that lacks ``idle_policies``.

        Raises:
            ValueError: If different episodes have one id, as those of two samplers may.
        """
        ids = self.episode_ids.tolist()
        results: dict[int, dict[Hashable, tuple[Hashable, float]]] = {
            episode: {} for episode in ids
        }

        def add(episode: int, agent: Hashable, policy_id: Hashable, reward: float) -> None:
            _, earlier = results[episode].get(agent, (None, 0.0))
            results[episode][agent] = policy_id, earlier + reward

        starts: Counter[tuple[int, Hashable, int, int]] = Counter()
        for policy_id, batch in self.items():
            episodes, agents = batch.episode_ids.tolist(), batch.agent_ids.tolist()
            for episode, agent, reward in zip(episodes, agents, entry_sums(batch), strict=True):
                add(episode, agent, policy_id, float(reward))
            if (joined := batch.episode_infos_by_episode.get(JOINED_AT)) is not None:
                starts.update(zip(episodes, agents, joined, batch.start_steps, strict=True))
        if repeated := [start[0] for start, count in starts.items() if count > 1]:
            raise ValueError(
                f"Several episodes have the id {repeated[0]}. Take the results of each sampler's "
                "batches before you concatenate them."
            )
        for episode, idle, policies in zip(ids, self.idle_rewards, self.idle_policies, strict=True):
            for agent, reward in idle.items():
                add(episode, agent, policies.get(agent), float(reward))
        return [dict(results[episode]) for episode in ids]

    def time_major(self, agent_ids: Sequence[Hashable] | None = None) -> AgentsByTime:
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
        if len(fragments) < len(self.lengths):
            raise ValueError("time_major() needs each episode in one piece, as one call gives.")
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
        sat_out = any(np.any(own.episode_infos_by_episode.get(SAT_OUT)) for own in self.values())
        if sat_out or not np.array_equal(np.unique(acting), np.arange(self.env_steps)):
            raise ValueError("time_major() needs a parallel env, but these agents took turns.")
        return firsts

    def __repr__(self) -> str:
        steps = {policy_id: len(batch.rewards) for policy_id, batch in self.items()}
        return f"<MultiAgentBatch of {self.env_steps} env steps; agent steps: {steps}>"

    def __getstate__(self) -> tuple[object, ...]:
        idle = self.idle_rewards, self.idle_policies
        return FORMAT_VERSION, self._batches, self.episode_ids, self.lengths, *idle, self.failures

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] > FORMAT_VERSION:
            raise ValueError(f"This batch has format version {state[0]}. Upgrade mpsampler.")
        MultiAgentBatch.__init__(self, *state[1:6])
        self.failures = state[6] if state[0] > 1 else {}


AnyBatch = EpisodeBatch | MultiAgentBatch

#: What a sampler returns: by default an ``EpisodeBatch``.
if TYPE_CHECKING:
    import typing_extensions

    BatchT = typing_extensions.TypeVar("BatchT", bound=AnyBatch, default=EpisodeBatch)
else:
    BatchT = TypeVar("BatchT", bound=AnyBatch)


def policy_batches(batch: AnyBatch) -> list[EpisodeBatch]:
    return [batch] if isinstance(batch, EpisodeBatch) else list(batch.values())


def entry_sums(batch: EpisodeBatch) -> NDArray[np.float64]:
    """Each entry's rewards, with any that its agent earned before its first action."""
    sums, infos = batch.returns(), batch.episode_infos_by_episode
    if EARLY_REWARD in infos:  # no step holds it, and each of an episode's fragments repeats it
        mask = mask_of(infos, EARLY_REWARD)
        counts = (batch.start_steps == 0) & (True if mask is None else mask)
        sums = sums + np.where(counts, infos[EARLY_REWARD], 0.0)
    return sums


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
    rows: dict[tuple[tuple[int, int], int], list[int]] = {}
    for row, key in enumerate(zip(places_of(joined), joined.episode_ids.tolist(), strict=True)):
        rows.setdefault(key, []).append(row)
    groups = [rows[key] for key in sorted(rows)]
    idle_rewards: list[dict[Hashable, float]] = [{} for _ in groups]
    idle_policies: list[dict[Hashable, Hashable]] = [{} for _ in groups]
    for group, rewards, policies in zip(groups, idle_rewards, idle_policies, strict=True):
        for row in group:
            policies.update(joined.idle_policies[row])
            for agent, reward in joined.idle_rewards[row].items():
                rewards[agent] = rewards.get(agent, 0.0) + reward
    return MultiAgentBatch(
        {policy_id: in_env_order(batch) for policy_id, batch in joined.items()},
        [joined.episode_ids[group[0]] for group in groups],
        [joined.lengths[group].sum() for group in groups],
        idle_rewards,
        idle_policies,
    )
