"""Reaching the attributes and methods of envs that live in other processes."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from mpsampler.data.nest import Array
from mpsampler.vector.proxies import EnvProxy, call_or_get, get_attribute, has_attribute


class RemoteVecEnv(VecEnv):
    """The methods of a ``VecEnv`` that only run a function on some of its envs.

    None of those functions is pickled by a name in this package, which a worker would then have
    to import, and torch with it.
    """

    @abc.abstractmethod
    def _apply(
        self, function: Callable[[Any], Any], envs: Sequence[int], name: str, *, reads: bool
    ) -> list[Any]:
        """The result of ``function`` for each of ``envs``, which are distinct and in order.

        ``EnvCall`` says what ``name`` and ``reads`` mean.
        """

    def _env_numbers(self, indices: VecEnvIndices) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _map(
        self,
        function: Callable[[Any], Any],
        indices: VecEnvIndices,
        name: str = "",
        *,
        reads: bool = False,
    ) -> list[Any]:
        envs = self._env_numbers(indices)
        distinct = sorted(set(envs))
        results = dict(
            zip(distinct, self._apply(function, distinct, name, reads=reads), strict=True)
        )
        return [results[env] for env in envs]

    @property
    def envs(self) -> list[EnvProxy]:
        """Stand-ins for the envs, for code that reads a ``DummyVecEnv``'s ``envs``."""
        return [EnvProxy(functools.partial(self._run_on_env, env)) for env in range(self.num_envs)]

    def _run_on_env(
        self, env: int, function: Callable[[Any], Any], *, name: str, reads: bool
    ) -> Any:
        return self._map(function, env, name, reads=reads)[0]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._map(lambda env: has_attribute(env, attr_name), None, reads=True))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._map(lambda env: get_attribute(env, attr_name), indices, reads=True)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        call = functools.partial(call_or_get, name=method_name, args=method_args, kwargs=kwargs)
        return self._map(call, indices, method_name)

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: Any = None
    ) -> list[bool]:
        def is_wrapped(env: Any) -> bool:
            while isinstance(env, gymnasium.Wrapper) and not isinstance(env, wrapper_class):
                env = env.env
            return isinstance(env, wrapper_class)

        return self._map(is_wrapped, indices, reads=True)

    def get_images(self) -> Sequence[Array | None]:
        if self.render_mode != "rgb_array":
            return [None] * self.num_envs
        return self.env_method("render")
