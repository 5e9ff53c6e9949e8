"""The interface that samplers expect of a worker."""

from typing import Any

from mpsampler.data.batch import EpisodeBatch


class Worker:
    """Owns an agent and envs, and runs episodes. Samplers take any class with these methods.

    Args:
        seed: This worker's own seed, which no other worker or restart is given.
        max_episode_length: The length at which an episode is truncated, or None.
        worker_number: The worker's place among its sampler's workers, from 0.
    """

    def __init__(
        self, *, seed: int = 0, max_episode_length: int | None = None, worker_number: int = 0
    ) -> None:
        self._seed = seed
        self._max_episode_length = max_episode_length
        self._worker_number = worker_number

    def update_agent(self, agent_update: Any) -> None:
        """Take a new agent, or new parameters for the current one."""
        raise NotImplementedError

    def update_env(self, env_update: Any) -> None:
        """Take the env to use from now on. The sampler has built, updated and seeded it."""
        raise NotImplementedError

    def rollout(self) -> EpisodeBatch:
        """Run an episode and return it."""
        raise NotImplementedError

    def shutdown(self) -> None:
        """Release whatever the worker holds."""
