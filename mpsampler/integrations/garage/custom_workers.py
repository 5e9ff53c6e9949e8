"""Running a garage worker class other than the three stock ones, by its own ``rollout``.

Pickled samplers refer to the classes here by their names and module.
"""

import copy
from typing import Any

from garage.experiment import deterministic
from gymnasium import spaces

import mpsampler as mps
from mpsampler.integrations.garage.batches import from_garage
from mpsampler.integrations.garage.devices import DeviceFollower
from mpsampler.integrations.garage.seeding import find_seedables
from mpsampler.integrations.garage.worker_fixes import fix_observations
from mpsampler.seeding.entropy import watching_entropy
from mpsampler.seeding.generators import seed_generators
from mpsampler.seeding.search import find_generators, generators_of_env


class PlaceholderEnv:
    """Carries an env update and a seed to a ``CustomWorker``.

    The core builds, seeds and resets an env for every worker, whereas a garage worker
    applies updates itself, to as many envs as it likes. This poses as that env.
    """

    def __init__(self, update: Any = None) -> None:
        self.update = update
        self.seed = 0
        self.observation_space = self.action_space = spaces.Discrete(1)

    def set_task(self, update: Any) -> None:
        self.update = update

    def reset(self, *, seed: int) -> tuple[int, dict[str, Any]]:
        self.seed = seed
        return 0, {}

    def step(self, action: Any) -> Any:
        raise TypeError("Only the garage worker can step its envs.")


class CustomWorker(mps.Worker):
    """The worker that a garage ``WorkerFactory`` builds, behind the core's interface."""

    def __init__(
        self, *, seed: int, max_episode_length: int | None, worker_number: int, factory: Any
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        factory = copy.copy(factory)
        factory._seed = seed
        # garage's workers call set_seed, and under LocalSampler a snapshot would then record a
        # worker's seed as the experiment's.
        experiment_seed = deterministic.get_seed()
        try:
            self._worker = factory(worker_number)
        finally:
            deterministic.seed_ = experiment_seed
        fix_observations(self._worker)
        self._device = DeviceFollower()
        self._generators: list[Any] = []

    def update_agent(self, agent_update: Any) -> None:
        self._worker.update_agent(agent_update)

    def update_env(self, env_update: PlaceholderEnv) -> None:
        copies = self._generators + find_generators(env_update.update)
        with watching_entropy() as unseeded:
            self._worker.update_env(env_update.update)
        # A worker may keep its envs under any name. What is callable is a method or a network.
        held = [value for value in vars(self._worker).values() if not callable(value)]
        self._generators = generators_of_env(held, copies, unseeded)
        seed_generators(self._generators + find_seedables(held), env_update.seed)

    def rollout(self) -> mps.EpisodeBatch:
        self._device.follow(getattr(self._worker, "agent", None))
        return from_garage(self._worker.rollout(), self._max_episode_length)

    def shutdown(self) -> None:
        self._worker.shutdown()
