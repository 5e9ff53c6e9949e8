"""Finding what a ``module:name`` string stands for, and adapting envs."""

import dataclasses
import functools
import inspect
import pkgutil
import re
from typing import Any

from gymnasium.envs.registration import EnvSpec

from mpsampler.envs.modules import import_named
from mpsampler.train.envs import NamedEnv

__all__ = [
    "import_object",
    "is_import_path",
    "name_of_env",
    "spec_as_json",
    "with_render_mode",
]


def is_import_path(text: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", text) is not None


def import_object(name: str) -> Any:
    import_named(name.partition(":")[0])
    return pkgutil.resolve_name(name)


def with_render_mode(source: Any, mode: str) -> Any:
    """An agent's env with ``render_mode`` in its config, unless it is built without one."""
    if isinstance(source, EnvSpec):
        return dataclasses.replace(source, kwargs={**source.kwargs, "render_mode": mode})
    build, env_config, takes_whole_config = source.args  # as prepare_env binds them
    if not takes_whole_config:
        try:
            inspect.signature(build).bind_partial(render_mode=mode)
        except TypeError:
            return source
    env_config = {**env_config, "render_mode": mode}
    return functools.partial(source.func, build, env_config, takes_whole_config)


def name_of_env(env: Any) -> str:
    if isinstance(env, str):
        return env
    if isinstance(env, NamedEnv | EnvSpec):
        return env.name if isinstance(env, NamedEnv) else env.id
    named = env if hasattr(env, "__qualname__") else type(env)
    return f"{named.__module__}:{named.__qualname__}"


def spec_as_json(source: Any, horizon: int | None) -> str | None:
    """gymnasium's record of how to make the env, if it has one that JSON can hold."""
    if not isinstance(source, EnvSpec):
        return None
    limit = min(filter(None, (source.max_episode_steps, horizon)), default=None)
    try:
        return dataclasses.replace(source, max_episode_steps=limit).to_json()
    except (TypeError, ValueError):
        return None
