"""Reaching the attributes and methods of envs that live in other processes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import gymnasium

from mpsampler.envs.updates import attribute_of, layers_of


def has_attribute(env: Any, name: str) -> bool:
    if hasattr(env, "has_wrapper_attr"):
        return bool(env.has_wrapper_attr(name))
    return any(hasattr(layer, name) for layer in layers_of(env))


def get_attribute(env: Any, name: str) -> Any:
    """PettingZoo's envs, and vector envs, lack gymnasium's methods for this."""
    if hasattr(env, "get_wrapper_attr"):
        return env.get_wrapper_attr(name)
    return attribute_of(env, name)


def call_or_get(env: Any, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    attribute = get_attribute(env, name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def set_attribute(env: Any, name: str, value: object) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
        return
    # PettingZoo's wrappers pass on reads, but not writes.
    *wrappers, inner = layers_of(env)
    for layer in [*(layer for layer in wrappers if name in vars(layer)), inner]:
        setattr(layer, name, value)


class RunsOnEnv(Protocol):
    """Calls a function with one env, in its worker. ``EnvCall`` says what the keywords mean."""

    def __call__(self, function: Callable[[Any], Any], *, name: str, reads: bool) -> Any: ...


class EnvProxy:
    """Reads, sets and calls the attributes of one env, or of a layer inside it, in its worker.

    Values come back as copies, so changing one in place does not change the env.
    """

    _run_on_env: RunsOnEnv
    _path: tuple[str, ...]

    def __init__(self, run_on_env: RunsOnEnv, path: tuple[str, ...] = ()) -> None:
        vars(self).update(_run_on_env=run_on_env, _path=path)

    def _run(self, function: Callable[[Any], Any], name: str = "", *, reads: bool = False) -> Any:
        path = self._path
        return self._run_on_env(
            lambda env: function(functools.reduce(getattr, path, env)), name=name, reads=reads
        )

    def __getattr__(self, name: str) -> Any:
        def read(layer: Any) -> tuple[str, Any]:
            if not hasattr(layer, name):
                return "missing", None
            value = getattr(layer, name)
            if isinstance(value, gymnasium.Env):
                return "env", None
            return ("method", None) if callable(value) else ("value", value)

        kind, value = ("missing", None) if name.startswith("__") else self._run(read, reads=True)
        if kind == "missing":
            raise AttributeError(f"The env has no attribute {name!r}.")
        if kind == "env":
            return EnvProxy(self._run_on_env, (*self._path, name))
        if kind == "method":
            return lambda *args, **kw: self._run(
                lambda layer: getattr(layer, name)(*args, **kw), name
            )
        return value

    def __setattr__(self, name: str, value: object) -> None:
        self._run(lambda layer: setattr(layer, name, value))
