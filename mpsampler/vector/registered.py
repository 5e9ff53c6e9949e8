"""Making a vector env from an id in gymnasium's registry."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from mpsampler.data.arguments import whole_number
from mpsampler.envs.resolver import as_update
from mpsampler.envs.updates import MakeFromSpec
from mpsampler.vector.vector_env import MultiprocessingVectorEnv


def make_vec(
    id: str | gymnasium.envs.registration.EnvSpec,
    num_envs: int = 1,
    *,
    n_workers: int | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = (),
    vector_kwargs: Mapping[str, Any] | None = None,
    **env_kwargs: Any,
) -> MultiprocessingVectorEnv:
    """Like ``gymnasium.make_vec``, for a ``MultiprocessingVectorEnv``.

    Args:
        id: A registered env's id or spec.
        wrappers: Each is applied to every env, in order.
        vector_kwargs: Further arguments of ``MultiprocessingVectorEnv``.
        **env_kwargs: For ``gymnasium.make``.
    """
    maker = getattr(as_update(id), "env_constructor", None)
    if not isinstance(maker, MakeFromSpec):
        raise TypeError(f"{id!r} is no gymnasium id. Pass functions to MultiprocessingVectorEnv.")
    if env_kwargs.pop("vectorization_mode", None) == "vector_entry_point":
        raise ValueError("An env's own vector entry point runs in one process. Use gymnasium's.")
    function = functools.partial(_make_env, maker, env_kwargs, tuple(wrappers or ()))
    options = {"n_workers": n_workers, **(vector_kwargs or {})}
    envs = MultiprocessingVectorEnv([function] * whole_number("num_envs", num_envs), **options)
    envs.spec = copy.deepcopy(maker.spec)
    envs.spec.kwargs.update(env_kwargs)
    return envs


def _make_env(
    maker: MakeFromSpec, kwargs: dict[str, Any], wrappers: Sequence[Callable[[Any], Any]]
) -> Any:
    env = gymnasium.make(maker.spec, **copy.deepcopy(kwargs))
    for wrapper in wrappers:
        env = wrapper(env)
    return env
