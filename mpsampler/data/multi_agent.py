"""The batch of a multi-agent env."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpsampler.data.batch import EpisodeBatch, in_env_order

FORMAT_VERSION = 1
#: In an entry's episode infos: what its agent earned before there was an action to credit.
EARLY_REWARD = "reward_before_first_action"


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
