"""What workers need for Tianshou's envs. It is here so that they import neither it nor torch."""

from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.envs.adapters.dict_envs import is_multi_agent_env
from mpsampler.envs.adapters.pettingzoo import is_game, is_turn_based
from mpsampler.envs.adapters.vector import is_vector
from mpsampler.envs.updates import layers_of
from mpsampler.pool.context import WorkerContext

#: The info key under which a reward for each agent travels.
REWARDS = "mpsampler rewards"


class TurnSpace(Space[Any]):
    """Any object. It tells the caller how many rewards a step has."""

    def __init__(self, n_agents: int) -> None:
        super().__init__()
        self.n_agents = n_agents


class Turns:
    """Tianshou's ``PettingZooEnv``: its observations fit no space, and its reward is a list."""

    def __init__(self, env: Any) -> None:
        self.env, self.action_space = env, env.action_space
        self.observation_space = TurnSpace(len(env.agents))
        self.reset = env.reset

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        observation, rewards, terminated, truncated, info = self.env.step(action)
        return observation, 0.0, terminated, truncated, {**info, REWARDS: np.array(rewards)}


def adapt(env: Any, context: WorkerContext) -> Any:
    if is_vector(env) or is_game(env) or is_multi_agent_env(env):
        raise TypeError(
            "Each of env_fns must return one gymnasium env, or a turn-based PettingZoo env in "
            f"tianshou.env.PettingZooEnv, not {env}."
        )
    return Turns(env) if is_turn_based(env) else env


def get_attribute(env: Any, name: str) -> Any:
    """That of the outermost layer that has it, or None, as from Tianshou's own workers."""
    return next((getattr(own, name) for own in layers_of(env) if hasattr(own, name)), None)


def set_attribute(env: Any, name: str, value: object) -> None:
    setattr(env.unwrapped, name, value)


def seed(env: Any, seed: int | None) -> Any:
    env.action_space.seed(seed)
    return env.seed(seed) if hasattr(env, "seed") else [seed]


def render(env: Any, keywords: dict[str, Any]) -> Any:
    return env.render(**keywords)
