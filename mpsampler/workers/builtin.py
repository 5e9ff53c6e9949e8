"""The built-in workers: three choices of share for one stepping loop."""

from typing import Any

from mpsampler.data.arguments import optional_limit, whole_number
from mpsampler.data.batch import EpisodeBatch
from mpsampler.envs.updates import EnvUpdate
from mpsampler.policies.actor import check_policy, is_parameters
from mpsampler.workers.engine import Engine
from mpsampler.workers.part import join_parts
from mpsampler.workers.share import Share
from mpsampler.workers.worker import Worker


class SteppingWorker(Worker):
    """What the built-in workers have in common."""

    def __init__(
        self, seed: int, max_episode_length: int | None, worker_number: int, n_envs: int | None
    ) -> None:
        limit = optional_limit("max_episode_length", max_episode_length)
        super().__init__(seed=seed, max_episode_length=limit, worker_number=worker_number)
        self._engine = Engine(seed, optional_limit("n_envs", n_envs), limit)

    @property
    def agent(self) -> Any:
        """The current policy."""
        return self._engine.agent

    @agent.setter
    def agent(self, agent: Any) -> None:
        self._engine.replace_agent(agent)

    @property
    def envs(self) -> tuple[Any, ...]:
        """The worker's envs, or its one vector env."""
        return tuple(self._engine.owner.envs)

    @property
    def env(self) -> Any:
        """The first of ``envs``. Assigning to it does not close the env that it replaces."""
        return next(iter(self._engine.owner.envs), None)

    @env.setter
    def env(self, env: Any) -> None:
        others = [None] * (len(self._engine.owner.envs) - 1)
        self._engine.update_envs([_Swap(env), *others] if others else _Swap(env))

    def update_agent(self, agent_update: Any) -> None:
        """Take parameters (a dict, tuple or array) or a new policy. None changes nothing."""
        if is_parameters(agent_update):
            self._engine.set_parameters(agent_update)
        elif agent_update is not None:
            check_policy(agent_update)
            self.agent = agent_update

    def update_env(self, env_update: Any) -> None:
        """Take an env in any form that a sampler does, or a list with one for each env.

        Running episodes are abandoned. None changes nothing.
        """
        if env_update is not None:
            self._engine.update_envs(env_update)

    def start_episode(self) -> None:
        """Begin a rollout, and reset the envs that need it."""
        engine = self._engine
        engine.begin(engine.share or self._own_share(engine.stepper.envs.n))
        engine.stepper.reset_due_envs(engine.actor)

    def step_episode(self) -> bool:
        """Step each running env once. Returns True when the rollout is complete."""
        stepper = self._engine.stepper
        stepper.run(self._engine.actor, ticks=1)
        return stepper.finished

    def collect_episode(self) -> EpisodeBatch:
        """The steps since ``start_episode``."""
        stepper = self._engine.stepper
        part = stepper.finish(self._worker_number)
        assert part.columns is not None
        return join_parts([part], part.columns, stepper.envs.spec, stepper.envs.fields, 0)

    def rollout(self) -> EpisodeBatch:
        """One episode from each env that has work, or one fragment from each env."""
        self.start_episode()
        while not self.step_episode():
            pass
        return self.collect_episode()

    def shutdown(self) -> None:
        """Close the envs."""
        self._engine.close()

    def _own_share(self, n_envs: int) -> Share:
        return Share("episodes", (1,) * n_envs)


class _Swap(EnvUpdate):
    def __init__(self, env: Any) -> None:
        self.env = env

    def __call__(self, old_env: Any = None) -> Any:
        return self.env


class DefaultWorker(SteppingWorker):
    """Collects whole episodes from one env."""

    def __init__(
        self, *, seed: int = 0, max_episode_length: int | None = None, worker_number: int = 0
    ) -> None:
        super().__init__(seed, max_episode_length, worker_number, None)


class VecWorker(SteppingWorker):
    """Collects whole episodes from ``n_envs`` envs, with one call of the policy per step.

    Without ``n_envs`` it has one env, or as many as its vector env holds.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        max_episode_length: int | None = None,
        worker_number: int = 0,
        n_envs: int | None = None,
    ) -> None:
        super().__init__(seed, max_episode_length, worker_number, n_envs)


class FragmentWorker(SteppingWorker):
    """Takes equally many steps in each of ``n_envs`` envs; episodes run on from call to call.

    The steps per env in a call are a multiple of ``timesteps_per_call``.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        max_episode_length: int | None = None,
        worker_number: int = 0,
        n_envs: int | None = None,
        timesteps_per_call: int = 1,
    ) -> None:
        super().__init__(seed, max_episode_length, worker_number, n_envs)
        self.timesteps_per_call = whole_number("timesteps_per_call", timesteps_per_call)

    def _own_share(self, n_envs: int) -> Share:
        return Share("fragment", (self.timesteps_per_call,) * n_envs)
