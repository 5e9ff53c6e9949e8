"""Making a vector env from an id in gymnasium's registry."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from mpsampler.data.arguments import whole_number
from mpsampler.envs.resolver import as_update
from mpsampler.envs.updates import MakeFromSpec
from mpsampler.errors import warn_caller
from mpsampler.vector.vector_env import MultiprocessingVectorEnv


def make_vec(
    id: str | gymnasium.envs.registration.EnvSpec,
    num_envs: int = 1,
    vectorization_mode: gymnasium.VectorizeMode | str | None = None,
    vector_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = (),
    *,
    n_workers: int | None = None,
    **env_kwargs: Any,
) -> MultiprocessingVectorEnv:
    """Like ``gymnasium.make_vec`` in its "sync" mode, for a ``MultiprocessingVectorEnv``.

    Args:
        id: A registered env's id or spec, or a vector env's spec.
        vectorization_mode: "sync" and "async" both give this class.
        wrappers: Each is applied to every env, in order.
        vector_kwargs: Further arguments of ``MultiprocessingVectorEnv``.
        **env_kwargs: For ``gymnasium.make``.
    """
    maker = getattr(as_update(id), "env_constructor", None)
    if not isinstance(maker, MakeFromSpec):
        raise TypeError(f"{id!r} is no gymnasium id. Pass functions to MultiprocessingVectorEnv.")
    spec = copy.deepcopy(maker.spec)
    # A vector env's spec keeps these among its kwargs. As in gymnasium, they count first.
    num_envs = whole_number("num_envs", spec.kwargs.pop("num_envs", num_envs))
    wrappers = spec.kwargs.pop("wrappers", wrappers) or ()
    vector_kwargs = spec.kwargs.pop("vector_kwargs", vector_kwargs) or {}
    mode = spec.kwargs.pop("vectorization_mode", vectorization_mode)
    if mode and gymnasium.VectorizeMode(mode) is gymnasium.VectorizeMode.VECTOR_ENTRY_POINT:
        raise ValueError("An env's own vector entry point runs in one process. Use gymnasium's.")
    if not (mode or wrappers) and str(spec.vector_entry_point).startswith("ale_py"):
        warn_caller(
            f"These envs of {spec.id} give the plain screen, while gymnasium.make_vec by default "
            'gives preprocessed stacks of frames. Pass wrappers, or vectorization_mode="sync".'
        )
    function = functools.partial(_make_env, MakeFromSpec(spec), env_kwargs, tuple(wrappers))
    options = {"n_workers": n_workers, **vector_kwargs}
    envs = MultiprocessingVectorEnv([function] * num_envs, **options)
    lists = {"wrappers": wrappers, "vector_kwargs": vector_kwargs}
    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs |= env_kwargs | {"num_envs": num_envs, "vectorization_mode": "sync"}
    envs.spec.kwargs |= {name: value for name, value in lists.items() if value}
    return envs


def _make_env(
    maker: MakeFromSpec, kwargs: dict[str, Any], wrappers: Sequence[Callable[[Any], Any]]
) -> Any:
    env = gymnasium.make(maker.spec, **copy.deepcopy(kwargs))
    for wrapper in wrappers:
        env = wrapper(env)
    return env
