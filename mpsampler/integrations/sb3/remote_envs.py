"""Reaching the attributes and methods of envs that live in other processes."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from mpsampler.data.nest import Array
from mpsampler.vector.env_driver import MissingAttribute, call_or_get


class RemoteVecEnv(VecEnv):
    """The methods of a ``VecEnv`` that only run a function on some of its envs.

    None of those functions is pickled by a name in this package, which a worker would then have
    to import, and torch with it.
    """

    @abc.abstractmethod
    def _apply(self, function: Callable[[Any], Any], envs: Sequence[int]) -> list[Any]:
        """The result of ``function`` for each of ``envs``, which are distinct and in order."""

    def _env_numbers(self, indices: VecEnvIndices) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _map(self, function: Callable[[Any], Any], indices: VecEnvIndices) -> list[Any]:
        envs = self._env_numbers(indices)
        distinct = sorted(set(envs))
        results = dict(zip(distinct, self._apply(function, distinct), strict=True))
        return [results[env] for env in envs]

    @property
    def envs(self) -> list["EnvProxy"]:
        """Stand-ins for the envs, for code that reads a ``DummyVecEnv``'s ``envs``."""
        return [EnvProxy(self, index) for index in range(self.num_envs)]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._map(lambda env: env.has_wrapper_attr(attr_name), None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        def get(env: Any) -> Any:
            try:
                return env.get_wrapper_attr(attr_name)
            except AttributeError as error:
                return MissingAttribute(str(error))

        return _all_found(self._map(get, indices))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        call = functools.partial(call_or_get, name=method_name, args=method_args, kwargs=kwargs)
        return _all_found(self._map(call, indices))

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: Any = None
    ) -> list[bool]:
        def is_wrapped(env: Any) -> bool:
            while isinstance(env, gymnasium.Wrapper) and not isinstance(env, wrapper_class):
                env = env.env
            return isinstance(env, wrapper_class)

        return self._map(is_wrapped, indices)

    def get_images(self) -> Sequence[Array | None]:
        if self.render_mode != "rgb_array":
            return [None] * self.num_envs
        return self.env_method("render")


def _all_found(results: list[Any]) -> list[Any]:
    """An AttributeError in a worker would arrive as a WorkerError, which SB3 does not catch."""
    for result in results:
        if isinstance(result, MissingAttribute):
            raise AttributeError(result.message)
    return results


class EnvProxy:
    """Reads, sets and calls the attributes of one env, or of a layer inside it, in its worker.

    Values come back as copies, so changing one in place does not change the env.
    """

    _vec_env: RemoteVecEnv
    _index: int
    _path: tuple[str, ...]

    def __init__(self, vec_env: RemoteVecEnv, index: int, path: tuple[str, ...] = ()) -> None:
        vars(self).update(_vec_env=vec_env, _index=index, _path=path)

    def _run(self, function: Callable[[Any], Any]) -> Any:
        path = self._path
        on_layer = lambda env: function(functools.reduce(getattr, path, env))  # noqa: E731
        return self._vec_env._map(on_layer, self._index)[0]

    def __getattr__(self, name: str) -> Any:
        def read(layer: Any) -> tuple[str, Any]:
            if not hasattr(layer, name):
                return "missing", None
            value = getattr(layer, name)
            if isinstance(value, gymnasium.Env):
                return "env", None
            return ("method", None) if callable(value) else ("value", value)

        kind, value = ("missing", None) if name.startswith("__") else self._run(read)
        if kind == "missing":
            raise AttributeError(f"The env has no attribute {name!r}.")
        if kind == "env":
            return EnvProxy(self._vec_env, self._index, (*self._path, name))
        if kind == "method":
            return lambda *args, **kw: self._run(lambda layer: getattr(layer, name)(*args, **kw))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._run(lambda layer: setattr(layer, name, value))
