"""The env of a rollout: finding it, wrapping it, and building it here to look at."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from mpsampler.common.errors import as_value_error
from mpsampler.envs import resolver, updates
from mpsampler.train.envs import say_which_reward, wrapped

__all__ = ["Wrapper", "built", "checked_env", "spec_as_json", "wrapped"]

Wrapper = Callable[[Any], Any]


def checked_env(env: Any, env_config: Mapping[str, Any]) -> Any:
    """A source for a sampler. It is built once, so that a mistake shows before workers start."""
    source = resolver.resolve(env, env_config)
    name = resolver.name_of_env(env)
    settings = f" with env_config {dict(env_config)}" if env_config else ""
    with as_value_error(f"Cannot make the env {name!r}{settings}"), built(source) as made:
        if isinstance(made, VectorEnv):
            raise ValueError("it is a vector env. Give a single one.")
        say_which_reward(made)
    return source


@contextlib.contextmanager
def built(source: Any) -> Iterator[Any]:
    env = resolver.make_env(source)
    try:
        yield env
    finally:
        updates.close_env(env)


def spec_as_json(source: Any, horizon: int | None) -> str | None:
    """gymnasium's record of how to make the env, if it has one that JSON can hold."""
    if not isinstance(source, EnvSpec):
        return None
    limit = min(filter(None, (source.max_episode_steps, horizon)), default=None)
    try:
        return dataclasses.replace(source, max_episode_steps=limit).to_json()
    except (TypeError, ValueError):
        return None
