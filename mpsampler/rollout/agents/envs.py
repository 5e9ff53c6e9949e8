"""The env of a rollout: finding it, wrapping it, and building it here to look at."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec

from mpsampler.envs import resolver, updates
from mpsampler.envs.adapters.vector import VectorGroup, check_flavour, is_vector
from mpsampler.envs.env_list import EnvList
from mpsampler.envs.recording import Recording
from mpsampler.errors import as_value_error
from mpsampler.train.envs import say_which_reward, wrapped

__all__ = [
    "Wrapper",
    "built",
    "checked_env",
    "each_env",
    "episode_limit",
    "single_space",
    "spec_as_json",
    "wrapped",
]

Wrapper = Callable[[Any], Any]


def checked_env(env: Any, env_config: Mapping[str, Any]) -> Any:
    """A source for a sampler. It is built once, so that a mistake shows before workers start."""
    if isinstance(env, list):
        if not env:
            raise ValueError("the list of envs is empty.")
        each = (checked_env(item, env_config) for item in env)
        return [own for item in each for own in (item if isinstance(item, list) else [item])]
    source = resolver.resolve(env, env_config)
    name = resolver.name_of_env(env)
    settings = f" with env_config {dict(env_config)}" if env_config else ""
    with as_value_error(f"Cannot make the env {name!r}{settings}"), built(source) as made:
        check_flavour(made)
        say_which_reward(made)
    return source


@contextlib.contextmanager
def built(source: Any) -> Iterator[Any]:
    env = resolver.make_env(source[0] if isinstance(source, list) else source)
    try:
        yield env
    finally:
        updates.close_env(env)


def each_env(change: Callable[..., Any], source: Any, *arguments: Any) -> Any:
    """``change(source, *arguments)``, or that of each item of a list with one for each worker."""
    if isinstance(source, list):
        return [change(item, *arguments) for item in source]
    return change(source, *arguments)


def single_space(env: Any, name: str) -> Any:
    """The "observation_space" or "action_space" of the env, or of each env of a vector env."""
    return getattr(env, f"single_{name}" if is_vector(env) else name)


def episode_limit(env: Any, horizon: int | None) -> int | None:
    """The most steps that an episode of a single-agent env can have."""
    group = VectorGroup(env, horizon) if is_vector(env) else EnvList([env], horizon, Recording())
    return group.spec.max_episode_length


def spec_as_json(source: Any, horizon: int | None) -> str | None:
    """gymnasium's record of how to make the env, if it has one that JSON can hold."""
    if not isinstance(source, EnvSpec):
        return None
    limit = min(filter(None, (source.max_episode_steps, horizon)), default=None)
    try:
        return dataclasses.replace(source, max_episode_steps=limit).to_json()
    except (TypeError, ValueError):
        return None
