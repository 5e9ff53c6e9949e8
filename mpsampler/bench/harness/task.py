"""The job that every contender in a workload is given."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium as gym
from numpy.typing import NDArray

from mpsampler.ipc.process.resources import usable_cpus

__all__ = ["Array", "Env", "EnvFactory", "Policy", "PolicyFactory", "Space", "Task"]

Array = NDArray[Any]
Env = gym.Env[Any, Any]
EnvFactory = Callable[[], Env]
Space = gym.Space[Any]


class Policy(Protocol):
    def get_actions(self, observations: Any, /) -> tuple[Any, dict[str, Any]]: ...

    def get_param_values(self) -> Any: ...

    def set_param_values(self, params: Any, /) -> None: ...


PolicyFactory = Callable[..., Policy]
"""Called with the observation space and the action space."""


@dataclass(frozen=True)
class Task:
    """Factories only, so that the process that runs the clock builds no env and no policy."""

    env: EnvFactory
    policy: PolicyFactory
    workers: int = field(default_factory=usable_cpus)
    envs_per_worker: int = 16
    steps: int = 8192
    """Steps that one call asks for."""
    vectorized: bool = False
    """Whether ``env`` builds a vector env that holds all the envs of a worker."""
    first_env: EnvFactory | None = None
    """Takes the place of ``env`` in worker 0."""
    envpool_id: str | None = None
    """EnvPool's own implementation of ``env``, if it has one."""
    envpool_options: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    """If set, the policy runs in the caller, and ``policy`` takes this as its ``device``."""

    @property
    def total_envs(self) -> int:
        return self.workers * self.envs_per_worker

    def env_of(self, worker: int) -> EnvFactory:
        return self.first_env if worker == 0 and self.first_env else self.env

    def spaces(self) -> tuple[Space, Space]:
        """The observation space and the action space of one env."""
        env: Any
        with closing(self.env()) as env:
            if self.vectorized:
                return env.single_observation_space, env.single_action_space
            observations, actions = env.observation_space, env.action_space
            # PettingZoo's are functions of the agent. All agents are taken to be alike.
            if callable(observations) and callable(actions):
                agent = env.possible_agents[0]
                return observations(agent), actions(agent)
            return observations, actions

    def make_policy(self) -> Policy:
        options = {"device": self.device} if self.device else {}
        return self.policy(*self.spaces(), **options)
