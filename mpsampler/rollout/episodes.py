"""Running an agent's numbered episodes on a sampler, a bounded number at a time."""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mpsampler.data.multi_agent import AnyBatch, env_steps_of, policy_batches
from mpsampler.envs.adapters.pettingzoo import is_game, is_turn_based
from mpsampler.envs.adapters.vector import is_vector
from mpsampler.rollout.agents.action_masks import note_legal_actions
from mpsampler.rollout.agents.envs import built, episode_limit
from mpsampler.rollout.agents.loading import LoadedAgent
from mpsampler.rollout.recording import Frame, StepRecorder
from mpsampler.samplers.local import LocalSampler
from mpsampler.samplers.processes import MultiprocessingSampler
from mpsampler.samplers.ray_sampler import RaySampler
from mpsampler.seeding.generators import derive
from mpsampler.store.episodes import cut_to, separate

__all__ = ["BACKENDS", "Budget", "EpisodeRunner", "RecordedEpisode", "Resets"]

BACKENDS = {"multiprocessing": MultiprocessingSampler, "local": LocalSampler, "ray": RaySampler}

# A call of the sampler is what a kill loses and what memory must hold. But workers idle at its
# end, so it should not be much shorter.
_CALL_SECONDS = 1.0
_CALL_BYTES = 32 << 20
_CALL_EPISODES = 1024


class Budget(NamedTuple):
    """How far a rollout goes. One of the two is None, and 0 steps means no limit."""

    steps: int | None
    episodes: int | None

    def used(self, episodes: int, steps: int) -> int:
        return steps if self.episodes is None else episodes

    @property
    def total(self) -> float:
        return self.episodes or self.steps or math.inf


class Resets(NamedTuple):
    """How each episode starts.

    Attributes:
        seed: Episode k's seed is derived from this and k, unless there are ``seeds``.
        options: For ``reset``: one dict, or a list with one for each episode.
    """

    seed: int
    seeds: Sequence[int] | None = None
    options: Mapping[str, Any] | list[Mapping[str, Any]] | None = None

    @classmethod
    def of_store(cls, manifest: Mapping[str, Any]) -> "Resets | None":
        """None if the episodes were not seeded one by one: a trainer's, or a vector env's."""
        seeded = manifest["budget"] and not manifest["settings"].get("vector_env")
        if manifest["seed"] is None or not seeded:
            return None
        return cls(manifest["seed"], manifest["settings"].get("reset_seeds"))

    @property
    def listed(self) -> int | None:
        """How many episodes the lists describe, if there are any."""
        lists = [own for own in (self.seeds, self.options) if isinstance(own, Sequence)]
        return min(map(len, lists), default=None)

    def seed_of(self, index: int) -> int:
        return self.seeds[index] if self.seeds else derive(self.seed, "episode", index=index)

    def before_repeat(self, first: int, count: int) -> int:
        """How many of these episodes can share a call, in which a repeated seed has other noise."""
        seen: set[int] = set()
        for seed in (self.seeds or ())[first : first + count]:
            if seed in seen:
                return len(seen)
            seen.add(seed)
        return count

    def arguments(self, first: int, count: int) -> dict[str, Any]:
        """For ``obtain_episodes``."""
        own, options = slice(first, first + count), self.options
        seeds = {"seed": self.seed, "first": first}
        result: dict[str, Any] = {"reset_seeds": list(self.seeds[own])} if self.seeds else seeds
        if options is not None:
            result["reset_options"] = options[own] if isinstance(options, list) else options
        return result


class RecordedEpisode(NamedTuple):
    episode: AnyBatch
    frames: list[Frame]


class EpisodeRunner:
    """Its episodes hold the env's own observations, and do not depend on the number of workers.

    Args:
        most_steps: No more of an episode than this will be wanted, so one may be endless.
    """

    def __init__(
        self,
        agent: LoadedAgent,
        resets: Resets,
        *,
        backend: str,
        workers: int | None,
        most_steps: int | None,
        recorder: StepRecorder | None = None,
    ) -> None:
        with built(agent.env) as env:
            multi_agent = is_game(env)
            self._turn_based = multi_agent and is_turn_based(env)
            self.fps: float = getattr(env, "metadata", {}).get("render_fps") or 30
            self._limit = agent.horizon if multi_agent else episode_limit(env, agent.horizon)
            self._is_vector = is_vector(env)
        if self._is_vector:
            if resets.seeds or resets.options:
                raise ValueError("A vector env resets itself, so it takes no seeds or options.")
            most_steps = None  # most cannot be cut short
        recorder = recorder or StepRecorder()
        self._recorder = recorder if multi_agent or recorder.renders or recorder.keys else None
        self._resets = resets
        # One step more tells an episode that the budget cuts from one that ends just there.
        limits = [agent.horizon, most_steps and most_steps + 1]
        self._sampler = BACKENDS[backend](
            agent.acting_policy(),
            agent.stepped_env(),
            seed=resets.seed,
            n_workers=len(agent.env) if isinstance(agent.env, list) else workers,
            max_episode_length=min(filter(None, limits), default=None),
            worker_args={"record_state": recorder} if self._recorder else None,
            check_finite=agent.config.get("check_finite", False),
            progress=False,
        )

    def close(self) -> None:
        self._sampler.close()

    def run(
        self, budget: Budget, episodes: int = 0, steps: int = 0
    ) -> Iterator[list[RecordedEpisode]]:
        """What is left of the budget after that many episodes and steps, a call at a time.

        Each list is emptied before the next call, which can then reuse the memory that it views.
        """
        workers, rounds = len(self._sampler.worker_pids), 1
        while (left := budget.total - budget.used(episodes, steps)) > 0:
            if budget.steps and episodes:
                left = workers * math.ceil(left * episodes / steps / workers)
            count, started = int(min(rounds * workers, left)), time.perf_counter()
            count = self._resets.before_repeat(episodes, count)
            group = self.episodes(episodes, count)
            nbytes = sum(e.nbytes + sum(len(f.compressed) for f in frames) for e, frames in group)
            if budget.steps:
                group = self._first_steps(group, budget.steps - steps, budget.steps)
            episodes += len(group)
            steps += sum(env_steps_of(recorded.episode) for recorded in group)
            yield group
            group.clear()
            growth = min(4, _CALL_SECONDS / (time.perf_counter() - started), _CALL_BYTES / nbytes)
            rounds = max(1, round(min(count * growth, _CALL_EPISODES) / workers))

    def episodes(self, first: int, count: int) -> list[RecordedEpisode]:
        if self._is_vector:
            each = math.ceil(count / len(self._sampler.worker_pids))
            batch = self._sampler.obtain_exact_episodes(each, None)
        else:
            batch = self._sampler.obtain_episodes(count, **self._resets.arguments(first, count))
        note_legal_actions(batch)
        for part in policy_batches(batch):
            part.env_spec = dataclasses.replace(part.env_spec, max_episode_length=self._limit)
        return [
            RecordedEpisode(episode, self._recorder.unpack(episode) if self._recorder else [])
            for episode in itertools.islice(separate(batch, first), count)
        ]

    def _first_steps(
        self, group: list[RecordedEpisode], room: int, total: int
    ) -> list[RecordedEpisode]:
        kept = []
        for episode, frames in group:
            if (length := env_steps_of(episode)) > room:
                episode, frames = cut_to(episode, room), frames[:room]
                if length > total and self._turn_based:
                    # The sampler's limit also truncated the players who were awaiting their turn.
                    for part in policy_batches(episode):
                        part.truncations[:] = False
            kept.append(RecordedEpisode(episode, frames))
            if (room := room - length) <= 0:
                break
        return kept
