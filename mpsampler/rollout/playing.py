"""Playing an agent's numbered episodes on a sampler, a bounded number at a time."""

import math
import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch, env_steps_of, parts_of
from mpsampler.data.nest import Array
from mpsampler.envs.env_list import EnvList
from mpsampler.envs.pettingzoo import is_game, is_turn_based
from mpsampler.envs.recording import Recording
from mpsampler.rollout.agents import Agent, built
from mpsampler.rollout.episodes import ENV_STEP, cut_to, separate
from mpsampler.rollout.policies import with_filter
from mpsampler.samplers.local import LocalSampler
from mpsampler.samplers.processes import MultiprocessingSampler
from mpsampler.samplers.ray_sampler import RaySampler

__all__ = ["BACKENDS", "Budget", "Frame", "Played", "Player"]

BACKENDS = {"multiprocessing": MultiprocessingSampler, "local": LocalSampler, "ray": RaySampler}

# A call of the sampler is what a kill loses and what memory must hold. But workers idle at its
# end, so it should not be much shorter.
_CALL_SECONDS = 1.0
_CALL_BYTES = 32 << 20
_CALL_EPISODES = 1024


class Budget(NamedTuple):
    """How far a rollout goes. One of the two is None."""

    steps: int | None
    episodes: int | None

    def used(self, episodes: int, steps: int) -> int:
        return steps if self.episodes is None else episodes

    @property
    def total(self) -> int:
        return self.episodes or self.steps or 0


class Frame(NamedTuple):
    """A rendered image. Raw, the frames of one episode can take gigabytes."""

    compressed: bytes
    shape: tuple[int, ...]

    def image(self) -> Array:
        return np.frombuffer(zlib.decompress(self.compressed), np.uint8).reshape(self.shape)


class Played(NamedTuple):
    episode: AnyBatch
    frames: list[Frame]


class _Witness:
    """Called in a worker before each step, to number it and perhaps to film it."""

    _info_key = "mpsampler_witness"

    def __init__(self, filming: bool) -> None:
        self._filming, self._calls = filming, 0

    def __call__(self, env: Any) -> dict[str, Any]:
        self._calls += 1
        if not self._filming:
            return {"call": self._calls}
        image = np.asarray(env.render())
        if image.dtype != np.uint8:
            raise ValueError(f"render() gave {image.dtype} values, not an image of uint8.")
        return {"call": self._calls, "frame": Frame(zlib.compress(image.tobytes(), 1), image.shape)}


class Player:
    """Episode k is seeded from ``(seed, k)``, and holds the env's own observations.

    Args:
        most_steps: No more of an episode than this will be wanted, so one may be endless.
        filming: Whether episodes come with their frames. The env must render arrays.
    """

    def __init__(
        self,
        agent: Agent,
        seed: int,
        *,
        backend: str,
        workers: int | None,
        most_steps: int | None,
        filming: bool = False,
    ) -> None:
        with built(agent.env) as env:
            game = is_game(env)
            self._turn_based = game and is_turn_based(env)
            self.fps: float = getattr(env, "metadata", {}).get("render_fps") or 30
            self._limit = agent.horizon
            if not game:
                self._limit = EnvList([env], agent.horizon, Recording()).spec.max_episode_length
        self._seed, self._filming = seed, filming
        self._witnessed = game or self._filming
        # One step more tells an episode that the budget cuts from one that ends just there.
        limits = [agent.horizon, most_steps and most_steps + 1]
        self._sampler = BACKENDS[backend](
            with_filter(agent.policy, agent.observation_filter),
            agent.env,
            seed=seed,
            n_workers=workers,
            max_episode_length=min(filter(None, limits), default=None),
            worker_args={"record_state": _Witness(self._filming)} if self._witnessed else None,
            check_finite=agent.config.get("check_finite", False),
            progress=False,
        )

    def close(self) -> None:
        self._sampler.close()

    def play(self, budget: Budget, episodes: int = 0, steps: int = 0) -> Iterator[Played]:
        """What is left of the budget after that many episodes, of that many steps in all."""
        workers, rounds = len(self._sampler.worker_pids), 1
        while (left := budget.total - budget.used(episodes, steps)) > 0:
            if budget.steps is not None and episodes:
                left = workers * math.ceil(left * episodes / steps / workers)
            count, started = min(rounds * workers, left), time.monotonic()
            nbytes = 0
            for episode, frames in self.episodes(episodes, count):
                nbytes += episode.nbytes + sum(len(frame.compressed) for frame in frames)
                room = math.inf if budget.steps is None else budget.steps - steps
                if env_steps_of(episode) > room:
                    at_own_limit = env_steps_of(episode) > budget.total
                    episode, frames = cut_to(episode, int(room)), frames[: int(room)]
                    if at_own_limit and self._turn_based:
                        # That limit also truncated the players who were waiting for their turn.
                        for part in parts_of(episode):
                            part.truncations[:] = False
                yield Played(episode, frames)
                episodes, steps = episodes + 1, steps + env_steps_of(episode)
                if steps == budget.steps:
                    return
            seconds = time.monotonic() - started
            growth = min(4, _CALL_SECONDS / seconds, _CALL_BYTES / nbytes)
            rounds = max(1, round(min(count * growth, _CALL_EPISODES) / workers))

    def episodes(self, first: int, count: int) -> Iterator[Played]:
        batch = self._sampler.obtain_episodes(count, seed=self._seed, first=first)
        for episode in separate(batch, first, self._limit):
            yield Played(episode, self._take_notes(episode) if self._witnessed else [])

    def _take_notes(self, episode: AnyBatch) -> list[Frame]:
        """Remove what the witness put among the infos. Returns the frames."""
        notes = [(part, part.env_infos.pop(_Witness._info_key)) for part in parts_of(episode)]
        by_call = {note["call"]: note for _, own in notes for note in own}
        if isinstance(episode, MultiAgentBatch):
            start = min(by_call)
            for part, own in notes:
                if ENV_STEP in part.env_infos:
                    raise ValueError(f"The env's info has the key {ENV_STEP!r}, which is reserved.")
                part.env_infos[ENV_STEP] = np.array([note["call"] - start for note in own])
        return [by_call[call]["frame"] for call in sorted(by_call)] if self._filming else []
