"""RLlib's preprocessors, which change observations before a policy sees them."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from mpsampler.data.nest import Array


class Preprocessor:
    """A base for the config key ``model.custom_preprocessor``.

    Define ``_init_shape(obs_space, options)`` and ``transform``. ``options`` is the config under
    ``model``.
    """

    def __init__(self, obs_space: gymnasium.Space[Any], options: Mapping[str, Any] | None = None):
        self._obs_space, self._options = obs_space, options or {}
        self.shape = tuple(self._init_shape(obs_space, self._options))

    @property
    def size(self) -> int:
        """The numbers in a transformed observation."""
        return math.prod(self.shape)

    def transform(self, observation: Any) -> Any:
        """One observation, as an array of ``shape``."""
        raise NotImplementedError(f"{type(self).__name__} must define transform.")

    def _init_shape(self, obs_space: Any, options: Mapping[str, Any]) -> tuple[int, ...]:
        raise NotImplementedError(f"{type(self).__name__} must define _init_shape.")


class PreprocessedEnv(gymnasium.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], kind: Any, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self.preprocessor = kind(env.observation_space, options)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.preprocessor.shape)

    def observation(self, observation: Any) -> Array:
        return np.asarray(self.preprocessor.transform(observation), np.float32)
